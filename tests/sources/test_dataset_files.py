"""Files as people save them."""

import csv
import datetime
import json
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import public_data

import evalbook as eb

ROWS = [{"question": "Café, or tea?", "answer": "007"}, {"question": "2 + 2", "answer": "no"}]
KEYS = {"input_keys": ["question"], "output_keys": ["answer"]}
CSV = 'question,answer\n"Café, or tea?",007\n2 + 2,no\n'
SEMICOLONS = "question;answer\nCafé, or tea?;007\n2 + 2;no\n"
JSONL = "".join(f"{json.dumps(row)}\n" for row in ROWS)
YAML = "- question: Café, or tea?\n  answer: 007\n- question: 2 + 2\n  answer: no\n"
TABLE = [["question", "answer"], *(list(row.values()) for row in ROWS)]


def save(name, content):
    if isinstance(content, dict):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in content.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(name)
    else:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(path, **options):
    return [example.dataset_row for example in eb.create_dataset("d", path, **options)]


SAVED = {
    "clean.csv": CSV,
    "~draft.csv": CSV,
    "bom.CSV": f"\ufeff{CSV}",
    "windows.csv": CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "tabs.csv": SEMICOLONS.replace(";", "\t"),
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "sep.csv": f"\ufeffsep=|\r\n{SEMICOLONS.replace(';', '|')}",
    "title.csv": f"Our tests\n{CSV}",
    "padded-title.csv": f"Tests, spring;\n;\n{SEMICOLONS}",
    "comments.csv": f"# Exported today\n# by a tool\n{CSV}",
    "empty-rows.csv": "\n" + CSV.replace("007\n", "007\n\n  \n,\n") + ",\n",
    "empty-columns.csv": CSV.replace("\n", ",,\n"),
    "spaces.csv": 'question, answer\n"Café, or tea?", 007\n2 + 2, "no"\n',
    "bom.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "array.jsonl": json.dumps(ROWS, indent=1),
    "bom.json": f"\ufeff{json.dumps(ROWS)}",
    "lines.json": JSONL,
    "keyed.json": json.dumps({"version": 1, "tags": ["a"], "tests": ROWS}),
    "bom.yaml": f"\ufeff{YAML}",
    "keyed.yml": f"tests:\n{YAML}",
    "clean.xlsx": {"Tests": TABLE},
    "untidy.xlsx": {"Notes": [["Read me"]], "Tests": [["Title"], [], *([None, *r] for r in TABLE)]},
}


@pytest.mark.parametrize("options", [KEYS, {}], ids=["named", "unnamed"])
@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_like_its_rows_however_it_was_saved(name, options):
    assert read(save(name, SAVED[name]), **options) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", CSV.replace("question,answer", " Question ,ANSWER"), KEYS),
        ("a.csv", CSV.partition("\n")[2], {"columns": ["question", "answer"]}),
        ("a.csv", SEMICOLONS.partition("\n")[2], {"columns": ["question", "answer"]}),
        ("a.csv", CSV.encode("cp1252"), {"encoding": "cp1252"}),
        ("a.txt", CSV.encode("utf-16"), {"encoding": "utf-16", "delimiter": ","}),
        ("a.json", json.dumps({"a": [{"b": 1}], "b": ROWS}), {"records_key": "b"}),
        ("a.xlsx", {"Old": [["a", "b"], [1, 2]], "New": TABLE}, {"sheet": "New"}),
        ("a.xlsx", {"Only": TABLE[1:]}, {"columns": ["question", "answer"]}),
    ],
)
def test_an_argument_settles_what_a_file_leaves_open(name, content, options):
    assert read(save(name, content), **options) == ROWS


def test_lines_above_a_named_header_are_passed_over_with_a_warning(caplog):
    path = save("a.csv", "Exported:,today,\nq,a,topic\n1,2,3\n")
    assert read(path, input_keys=["q"]) == [{"q": "1", "a": "2", "topic": "3"}]
    assert "the header is line 2" in caplog.text


def test_a_row_of_totals_is_pointed_out(caplog):
    read(save("a.csv", f"{CSV},Total\n"), **KEYS)
    assert "a.csv, line 4: the input is empty" in caplog.text
    assert "a.csv, line 4: this looks like a row of totals" in caplog.text


def test_text_stays_as_written_and_json_is_decoded_only_on_request():
    cells = {"a": " 1.50 ", "b": "NA", "c": '{"k": [1]}', "d": "x" * 1_000_000}
    pd.DataFrame([cells]).to_csv("a.csv")
    limit = csv.field_size_limit()
    assert read("a.csv") == [{"column 1": "0", **cells}]
    assert read("a.csv", json_keys=["c"])[0]["c"] == {"k": [1]}
    assert csv.field_size_limit() == limit


def test_yaml_has_only_jsons_types():
    text = "- &a {a: yes, b: 1:30, c: 2024-01-02, d: 1.5, e: True, f: ~, g: '1'}\n- {<<: *a, d: 2}"
    first = {"a": "yes", "b": "1:30", "c": "2024-01-02", "d": 1.5, "e": True, "f": None, "g": "1"}
    assert read(save("a.yaml", text)) == [first, first | {"d": 2}]


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_a_value_may_nest_as_deep_as_the_limit(name):
    rows = [{"q": json.loads("[" * 199 + "]" * 199)}]
    assert read(save(name, json.dumps({"tests": rows}))) == rows


def test_a_workbooks_cells_are_read_as_they_show():
    rows = [list("abcdef"), [4, 0.5, True, datetime.date(2024, 1, 2), "#N/A", None]]
    (row,) = read(save("a.xlsx", {"S": rows}))
    assert json.dumps(list(row.values())) == '[4, 0.5, true, "2024-01-02", "#N/A", ""]'


def test_parquet_keeps_nested_values_and_drops_an_unnamed_index():
    rows = [{"input": {"k": [1]}}, {"input": {"k": []}}]
    pd.DataFrame(rows, index=["x", "y"]).to_parquet("a.parquet")
    assert read("a.parquet") == rows


def test_a_corrected_file_gives_the_corrected_version_at_once():
    read(save("a.csv", CSV))
    save("a.csv", CSV.replace("no", "4"))
    assert [read("a.csv")[1]["answer"] for _ in range(2)] == ["4", "4"]


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
REFUSED = [
    ("a.csv", CSV.encode("cp1252"), {}, "line 2: the text is not UTF-8.*encoding="),
    ("a.csv", "q,a\n".encode("utf-16-le"), {}, "NUL.*encoding="),
    ("a.csv", CSV, {"output_keys": ["anser"]}, "Did you mean 'answer'"),
    ("a.csv", "a,b,a \n1,2,3\n", {}, "line 1: the column 'a' is repeated"),
    ("a.csv", CSV + CSV, {}, "line 4: the header is repeated"),
    ("a.csv", 'id,q\n1,"a\nb"\n1,c\n', {}, "line 4: the id '1' is repeated"),
    ("a.csv", "q,a\n1,2\n3\n", {}, "line 3.*column 'a' is missing"),
    ("a.csv", "q\nHello, world\nBye\n", {}, "line 2: column 2.*double quotes"),
    ("a.csv", 'q,a\n1,"2\n3,4\n', {}, "line 2: a quote is never closed"),
    ("a.csv", 'q,a\n1,{"x": 1, "y": 2}\n', {}, "line 2.*Column 'a'.*bare JSON"),
    ("a.csv", 'q,a\n1,[1]\n2,"{""x"":}"\n', {"json_keys": "a"}, "line 3: in column 'a'.*json_keys"),
    ("a.csv", "a,b;c\n1,2;3\n", {}, "delimiter="),
    ("a.csv", "q\na; b\nc; d\n", {}, "delimiter="),
    ("a.csv", CSV.partition("\n")[2], {}, "not a header.*columns="),
    ("a.csv", CSV, {"columns": ["question", "answer"]}, "a header already"),
    ("a.csv", "q,a\n", {}, "no rows"),
    ("a.jsonl", JSONL + '{"a": 1,}\n', {}, "line 3, column .*comma"),
    ("a.jsonl", '{"a": 1, "a": 2}', {}, "line 1: the key 'a' is repeated"),
    ("a.jsonl", '{"a": ' + "[" * 100_000, {}, "200 levels"),
    ("a.json", '[\n{"id": 1, "q": 1},\n{"id": 1, "q": 1}]', {}, "record 2: the id"),
    ("a.json", '{"id": 1}\r\r{"id": 1}', {}, "line 3: the id"),
    ("a.json", '[{"id": 7, "a": 1, "a": 2}]', {}, "key 'a' is repeated.*starts with 'id': 7"),
    ("a.json", '{"a": [{"q": 1}], "a": [{"q": 2}]}', {}, "key 'a' is repeated, in"),
    ("a.json", '[{"q": 1},\n{"q": 2', {}, "line 2, column 8.*cut off"),
    ("a.json", "[" * 100_000, {}, "nests more than 200"),
    ("a.json", '{"a": [{"q": 1}], "b": [{"q": 2}]}', {}, "records_key="),
    ("a.json", '{"question": {"0": "a", "1": "b"}}', {}, "no list of rows"),
    ("a.yaml", ALIASES, {}, "aliases expand"),
    ("a.yaml", "[" * 100_000, {}, "200 levels"),
    ("a.yaml", "- " * 100_000, {}, "more than 200 levels"),
    ("a.yaml", "- &a {q: *a}", {}, "line 1: the aliases"),
    ("a.yaml", "- q: *bold*", {}, "not valid YAML.*starts with a symbol"),
    ("a.yaml", "- q: {{name}}", {}, "line 1: a key must be text"),
    ("a.yaml", "- id: 1\n- id: 1", {}, "line 2: the id"),
    ("a.yaml", "- a: 1\n  a: 2", {}, "line 2: the key 'a' is repeated"),
    ("a.yaml", "- a: !!python/name:len ''", {}, "has no JSON form"),
    ("a.xlsx", {"A": TABLE, "B": TABLE}, {}, "several sheets.*sheet="),
    ("a.xlsx", {"Tests": TABLE}, {"sheet": "Test"}, "Did you mean 'Tests'"),
    ("a.xlsx", {"A": [["q"], ["=1+1"]]}, {}, "cell A2: the formula was saved without"),
    (
        "a.xlsx",
        {"A": [["q"], *[[]] * 4000, {"XFD": 1}]},
        {},
        "cell XFD4002.*limit of 5,000,022 cells",
    ),
    ("a.xlsx", CSV, {}, "not a readable workbook"),
    ("a.parquet", CSV, {}, "not readable Parquet"),
    ("a.pdf", CSV, {}, "format is not known"),
]


@pytest.mark.parametrize("case", REFUSED, ids=[case[3] for case in REFUSED])
def test_a_refusal_names_the_file_the_place_and_the_fix_and_stores_nothing(case):
    name, content, options, message = case
    with pytest.raises(eb.DataError, match=f"^{name}.*{message}"):
        read(save(name, content), **options)
    assert eb.list_datasets() == []


@pytest.mark.slow
@pytest.mark.parametrize(("name", "form"), [("a.csv", "q\n%s"), ("a.jsonl", '{"q": "%s"}')])
def test_a_cell_over_the_limit_is_refused(name, form):
    with pytest.raises(eb.DataError, match="over the limit of 32,000,000 characters"):
        read(save(name, form % ("x" * 32_000_001)))


def save_cells(cells):
    book = openpyxl.Workbook()
    for place, value in cells.items():
        book.active[place] = value
    book.save("a.xlsx")
    return "a.xlsx"


def replace_in_workbook(old, new):
    with zipfile.ZipFile("a.xlsx") as book:
        parts = {name: book.read(name) for name in book.namelist()}
    with zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        for name, content in parts.items():
            book.writestr(name, content.replace(old, new))


@pytest.mark.parametrize(("place", "value"), [("AU1048576", "x"), ("T1048576", " ")])
def test_a_far_stray_cell_is_named_before_the_grid_is_built(place, value):
    with pytest.raises(eb.DataError, match=f"as far as cell {place}.*Clear stray cells"):
        read(save_cells({"A1": "q", "A2": "a", place: value}))


@pytest.mark.slow
def test_a_table_away_from_the_corner_and_a_stray_space_are_read():
    cells = {"C3": "q", "D3": "a", "C4": 0, "D5": "#N/A", "C6": False, "D1048576": " "}
    assert read(save_cells(cells)) == [
        {"q": 0, "a": ""},
        {"q": "", "a": "#N/A"},
        {"q": False, "a": ""},
    ]


@pytest.mark.slow
def test_a_small_workbook_that_unpacks_to_a_large_one_is_refused():
    save_cells({"A1": "q"})
    replace_in_workbook(
        b"</sheetData>", b"<row><c><v>1</v></c></row>" * 2_000_000 + b"</sheetData>"
    )
    with pytest.raises(eb.DataError, match="unpacks to more than"):
        read("a.xlsx")


def test_shared_text_counts_in_every_cell_that_shows_it():
    save_cells({"A1": "q"})
    replace_in_workbook(
        b"</sheetData>", b'<row><c t="s"><v>0</v></c></row>' * 501 + b"</sheetData>"
    )
    with zipfile.ZipFile("a.xlsx", "a") as book:
        book.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'x' * 10**6}</t></si></sst>")
    with pytest.raises(eb.DataError, match="more than 200,000,000 bytes of text"):
        read("a.xlsx")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form", "item", "options"),
    [
        ("a.jsonl", '{"q": [%s0]}', "[]," * 2, {}),
        ("a.jsonl", "[%s0]", "[]," * 3, {}),
        ("a.json", '[{"q": [%s0]}]', "0," * 2, {}),
        ("a.csv", 'q\n"[%s0]"', "{},", {"json_keys": "q", "delimiter": ";"}),
        ("a.csv", "q,a\n%s0", ",,", {}),
    ],
)
def test_a_row_of_millions_of_values_is_refused(name, form, item, options):
    with pytest.raises(eb.DataError, match=r"holds more than [\d,]+ (values|lists)"):
        read(save(name, form % (item * 2_600_000)), **options)


def test_commas_and_brackets_in_text_are_not_values():
    row = {"q": '\\"' + "[,{" * 2_000_000}
    assert read(save("a.jsonl", json.dumps(row))) == [row]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "yaml", "xlsx", "parquet"])
def test_a_damaged_file_is_read_or_gives_a_data_error(suffix):
    path = Path(f"a.{suffix}")
    pd.DataFrame(ROWS).to_parquet("a.parquet")
    texts = {"csv": CSV, "jsonl": JSONL, "json": json.dumps({"a": ROWS}), "yaml": YAML}
    if suffix != "parquet":
        save(path, texts.get(suffix, {"Tests": TABLE}))
    whole, refusals = path.read_bytes(), []
    junk = st.binary(max_size=4) | st.text('"[]{},:;&*!-\n\0\\', max_size=4).map(str.encode)

    @given(st.integers(0, len(whole)), st.sampled_from([0, 1, 4, 30, len(whole)]), junk)
    def damage(start, length, inserted):
        path.write_bytes(whole[:start] + inserted + whole[start + length :])
        try:
            read(path)
        except eb.DataError as error:
            refusals.append(str(error))

    damage()
    assert refusals
    assert all(message.startswith(path.name) for message in refusals)


PUBLIC_COUNTS = {
    "gsm8k/test.jsonl": 1319,
    "gsm8k/example_model_solutions.jsonl": 1319,
    "mmlu/abstract_algebra_test.csv": 100,
    "mmlu/college_computer_science_test.csv": 100,
    "mmlu/high_school_mathematics_test.csv": 270,
    "openai-evals/pattern_identification.jsonl": 250,
    "pandalm/testset-v1.json": 999,
    "pandalm/gpt-3.5-turbo-testset-v1.json": 999,
    "pandalm/pandalm-7b-testset-v1.json": 999,
    "promptfoo/csv-metadata.tests.csv": 3,
    "promptfoo/simple-test.tests.csv": 3,
    "promptfoo/simple-csv.tests.csv": 4,
    "small-n/langchain_data_tool_use_FULL.csv": 20,
    "small-n/matharena_aime_II.csv": 60,
    "tau-bench/gpt-4o-airline.jsonl": 200,
    "csv-spectrum/csvs/location_coordinates.csv": 1,
    "csv-spectrum/json/location_coordinates.json": 1,
}


@pytest.mark.parametrize("name", PUBLIC_COUNTS)
def test_public_data_loads_with_its_published_count(name):
    path, options = public_data(name), {}
    if name.startswith("mmlu"):
        with pytest.raises(eb.DataError, match="columns="):
            read(path)
        options = {"columns": ["question", *"ABCD", "answer"]}
    assert len(read(path, **options)) == PUBLIC_COUNTS[name]


def test_csv_spectrum_equals_its_json():
    folder = public_data("csv-spectrum")
    # The JSON of location_coordinates is known to differ from its CSV.
    paths = [path for path in folder.glob("json/*") if path.stem != "location_coordinates"]
    assert len(paths) == 11
    for path in paths:
        assert read(folder / f"csvs/{path.stem}.csv") == read(path) == json.loads(path.read_bytes())


@pytest.mark.slow
def test_a_sheet_with_too_many_cells_is_refused_before_they_are_read():
    save("a.xlsx", {"S": [["q"], ["a"]]})
    with zipfile.ZipFile("a.xlsx") as book:
        parts = {name: book.read(name) for name in book.namelist()}
    with zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        book.writestr("padding", bytes(1_000_000), zipfile.ZIP_STORED)
        for name, part in parts.items():
            book.writestr(name, part.replace(b"</sheetData>", b"<c><v>1</v></c>" * 8_100_000))
    with pytest.raises(eb.DataError, match=r"8,000,000 filled cells\. Save it as CSV"):
        read("a.xlsx")
