site_name: evalbook
strict: true
use_directory_urls: false # So that site/index.html works as a file.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site loads nothing from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/hooks.py]
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Get started:
      - evalbook: index.md
      - tutorial.md
      - concepts.md
  - Run:
      - datasets.md
      - running.md
      - attachments.md
      - tracing.md
  - Score:
      - evaluators.md
      - judges.md
      - agents.md
      - conversations.md
      - labels.md
  - Decide:
      - comparing.md
      - findings.md
      - sweeps.md
      - optimizing.md
      - ci.md
      - history.md
      - web-ui.md
  - Save time and money:
      - resuming.md
      - caching.md
      - parallel.md
  - Move data in and out:
      - production.md
      - monitoring.md
      - importing.md
      - export.md
      - phoenix.md
  - Work as a team:
      - storage.md
      - server.md
      - hosting.md
  - Look up:
      - reference.md
      - commands.md
      - statistics.md
      - benchmarks.md
      - development.md
