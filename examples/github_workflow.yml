# Save as .github/workflows/evals.yml. It expects bot.py, examples.csv and main.db in the
# repository, and evalbook in requirements.txt.
name: Evals

on:
  pull_request:
  push:
    branches: [main] # Fills a cache that every pull request can read.

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: evals-${{ github.ref }}

jobs:
  evals:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt

      # The store holds the cached model calls and the history. A key is never written twice, so
      # each run has its own, and starts from the newest.
      - id: store
        uses: actions/cache/restore@v4
        with:
          path: .evalbook
          key: evalbook-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: evalbook-

      - name: Run
        env:
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
        # Exit code 1 means that some runs failed, which the check reports.
        run: evalbook run bot.py:answer --dataset examples.csv -e bot.py:correct --name ci || test $? = 1

      - name: Keep what was paid for, even if the job fails
        if: always()
        uses: actions/cache/save@v4
        with:
          path: .evalbook
          key: ${{ steps.store.outputs.cache-primary-key }}

      - name: Check against the pinned baseline
        run: evalbook check ci --baseline main.db --markdown > comment.md

      - name: Update the comment
        # A pull request from a fork may not comment.
        if: >-
          !cancelled() && hashFiles('comment.md') != ''
          && github.event.pull_request.head.repo.full_name == github.repository
        env:
          GH_TOKEN: ${{ github.token }}
          ISSUES: repos/${{ github.repository }}/issues
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          printf '\n<!-- evalbook -->\n' >> comment.md
          ours='.user.type == "Bot" and (.body | contains("<!-- evalbook -->"))'
          id=$(gh api "$ISSUES/$NUMBER/comments" --paginate --jq ".[] | select($ours) | .id" | tail -1)
          if [ -n "$id" ]; then
            gh api --silent --method PATCH "$ISSUES/comments/$id" --field body=@comment.md
          else
            gh api --silent "$ISSUES/$NUMBER/comments" --field body=@comment.md
          fi
