import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.cli.compare.bodies import Template
from gateway.cli.compare.records import InputError
from gateway.cli.compare.samples import read_samples

TEXTS = ["café", "one\u2028line"]
BODIES = [{"model": "m", "messages": [{"role": "user", "content": text}]} for text in TEXTS]
FORMS = {
    "text": TEXTS,
    "bodies": BODIES,
    "openai": [{"custom_id": "a", "url": "/v1/chat/completions", "body": body} for body in BODIES],
    "anthropic": [{"custom_id": "a", "params": body} for body in BODIES],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("gap", ["\n", "\r\n", "\r", " \n\n\t\n", "\n\ufeff"])
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, form, encoding, gap):
    lines = [x if form == "text" else json.dumps(x, ensure_ascii=False) for x in FORMS[form]]
    path = tmp_path / "requests"
    path.write_bytes((gap.join(lines) + gap).encode(encoding))
    samples, _ = read_samples(str(path), Template(model="m"))
    assert [sample.body for sample in samples] == BODIES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "has no requests"),
        (b'{"input": "a"}\n[1]', "line 2 is neither a JSON object nor a text"),
        (b'{"input": "a"}\n{"text": "b"}', "line 2 is for /v1/chat"),
        (b'{"messages": "hello"}', "line 1 has messages that are not a list"),
        (b'{"input": "a"}\n{"prompt": "b"}', "line 2 is for /v1/completions"),
        (b'{"url": "v1/embeddings", "body": {"input": "a"}}', "line 1 has a url"),
        (b'{"input": "a"}\n{"input": "caf\xe9"}', "not UTF-8 at line 2"),
        ('{"input": "a"}'.encode("utf-16-le"), "line 1 is not text in a known encoding"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, message):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_samples(str(path), Template(model="m"))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="absent cannot be read"):
        read_samples(str(tmp_path / "absent"), Template())


def read(folder, name, content, **options):
    (folder / name).write_bytes(content.encode())
    return read_samples(str(folder / name), Template(model="m", **options))


def texts_of(samples):
    return [each.body["messages"][-1]["content"] for each in samples.requests]


CELLS = st.text("ab é日,;|\t\"'\n", min_size=1, max_size=12).map(str.strip).filter(bool)


@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    names=st.permutations(["id", "review", "gold"]),
)
def test_a_table_reads_back_as_it_was_written(tmp_path, rows, delimiter, quoting, names):
    out = io.StringIO()
    writer = csv.DictWriter(out, names, delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows({"id": 1, "review": text, "gold": label} for text, label in rows)
    samples = read(tmp_path, "t.csv", out.getvalue(), column="review", label_column="gold")
    assert list(zip(texts_of(samples), [r.label for r in samples.requests], strict=True)) == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'Exported today\n\nid,review\n1,"Good, cheap"\n2,Bad'),
        ("t.csv", 'Review,\nid,review\n1,"Good, cheap"\n,\n2,Bad\n3,'),
        ("t.csv", "sep=;\nid; Review \n1;Good, cheap\n2;Bad"),
        ("t.csv", 'id, review\n1, "Good, cheap"\n\ufeffid, review\n2, Bad'),
        ("t.csv", 'id,review\n1,"Good, cheap",\n2,Bad,'),
        ("t.csv", ',review,,\n0,"Good, cheap",,\n1,Bad'),
        ("t.csv", "review\nGood, cheap\nBad"),
        ("t.csv", 'id,review\n1,"Good, cheap"\nID,Review\n2,Bad'),
        ("t.csv", "review;price\nGood, cheap;1\nBad;2\nTotal;3"),
        ("t.tsv", 'id\treview\n"1" a\tGood, cheap\n2\tBad'),
        ("t.md", "| id | review |\n|---|:---:|\n| 1 | Good, cheap |\n| 2 | Bad |"),
        ("t.txt", "id\treview\n1\tGood, cheap\n2\tBad"),
        ("t.jsonl", '{"review": "Good, cheap"}\n{"review": NaN}\n{"Review": "Bad"}'),
        ("t.jsonl", '{\n "review": "Good, cheap"\n},\n{\n "review": "Bad"\n}'),
        ("t", '[\n{"input": 1, "review": "Good, cheap"}, {"input": 2, "review": "Bad"}]'),
        ("t.json", '{"count": 2, "data": [{"review": "Good, cheap"}, {"review": "Bad"}]}'),
    ],
)
def test_records_as_people_save_them(tmp_path, name, content):
    assert texts_of(read(tmp_path, name, content, column="review")) == ["Good, cheap", "Bad"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'review\n"Good, cheap"\nBad'),
        ("t.csv", 'prompt\n"Good, cheap"\nBad'),
        ("t.csv", 'input\n"Good, cheap"\nBad'),
        ("t.json", '["Good, cheap", "Bad"]'),
        ("t.jsonl", '{"review": "Good, cheap"}\n{"review": "Bad"}'),
        ("t.txt", "Good, cheap\nBad"),
    ],
)
def test_a_file_with_nothing_but_texts_needs_no_column(tmp_path, name, content):
    assert texts_of(read(tmp_path, name, content)) == ["Good, cheap", "Bad"]


def test_what_was_left_out_is_said_and_lines_are_the_files_own(tmp_path):
    samples = read(tmp_path, "t.csv", 'Title\nid,text\n1,"a\nb"\n2,\n3,c', column="text")
    assert [each.line for each in samples.requests] == [3, 6]
    assert samples.notes == [
        "The header is line 2. Rows above it were left out: 1.",
        "Left out for having no text: 1, first line 5.",
    ]


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("t.csv", "id,text\n1,a", None, '"id", "text": choose the text with --column'),
        ("t.csv", "id;text\n1;a", "review", 'no header with a column "review": it has "id", "t'),
        ("t.csv", "text,text\na,b", "text", "2 columns named"),
        ("t.csv", "id,text,gold\n1,a,x\n2,Good, cheap,", "text", "but 4 at line 3"),
        ("t.csv", "text,gold\na,x\n(1 row)", "text", "but 1 at line 3"),
        ("t.jsonl", '{"text": "a"}\n{"gold": "x"}', None, 'line 2 has no column "text"'),
        ("t.csv", "text,gold\na,x\nGold,Text\ny,b", "text", "in another order from line 3"),
        ("t.csv", "text,gold,\na,x,\nGood, cheap,y", "text", "last named column at line 3"),
        ("t.csv", "text,\nGood, cheap\na,\nb,\nc,", None, "last named column at line 2"),
        ("t.csv", 'id,text\n1,"open\n2,b', "text", "quote out of place in the row at line 2"),
        ("t.csv", "It broke in a week.\nFine.", None, "may not be a header"),
        ("t.csv", "Reviews\nid,text\n1,a\n2,b", None, "may not be a header"),
        ("t.csv", "Monthly export\n\ntext\na\nb", None, "may not be a header"),
        ("t.txt", "id,text\n1,a\n2,b", None, "looks like a table"),
        ("t.txt", "It broke in a week.\t0\nFine, I think.\t1", None, "looks like a table"),
        ("t.txt", "It broke in a week.,0\nFine.,1", None, "looks like a table"),
        ("t.txt", "text, gold\nIt broke., no\nFine., yes", None, "looks like a table"),
        ("t.csv", "id,text\n1,a\ntext,id\nb,2", "text", "in another order from line 3"),
        ("t.jsonl", '{"input": "a", "topic": "b"}', None, "choose one with --column"),
        ("t.jsonl", '{"model": "m", "prompt": "a", "response": "b"}', None, "one with --column"),
        ("t.txt", '{"id": 1, "text": "a"}', None, "looks like JSON"),
        ("t.jsonl", '{"input": "a", "output": "b"}', None, "choose one with --column"),
        ("t.json", '[{"text": "a"}, {"txt": "b"}]', "text", 'item 2 has no column "text"'),
        ("t.jsonl", '{"text": ["a"]}', "text", "where a text should be"),
        ("t.jsonl", '{"text": "\\ud800"}', "text", "surrogate"),
        ("t.XLSX", "PK", "text", ".xlsx file: save the sheet as CSV"),
    ],
)
def test_what_would_have_to_be_guessed_is_refused(tmp_path, name, content, column, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content, column=column)


def test_the_format_can_be_given(tmp_path):
    samples = read(tmp_path, "t.csv", "id,text\n1,a\n2,b", format="text")
    assert texts_of(samples) == ["id,text", "1,a", "2,b"]


def test_a_label_beside_a_request_is_not_sent(tmp_path):
    line = json.dumps(BODIES[0] | {"label": 1})
    [request], _ = read(tmp_path, "t.jsonl", line, label_column="label")
    assert (request.body, request.label) == (BODIES[0], "1")
    with pytest.raises(InputError, match='no labels in a column "gold"'):
        read(tmp_path, "t.jsonl", line, label_column="gold")


def test_stray_quotes_swallow_no_rows_in_silence(tmp_path):
    content = 'text\tgold\n"Jaws was good\t1\nDull\t0\nI liked Jaws"\t1'
    samples = read(tmp_path, "t.tsv", content, column="text")
    assert texts_of(samples) == ['"Jaws was good', "Dull", 'I liked Jaws"']
    assert samples.notes == ["Line 3 is within quotes but has a row's cells: read as a row."]

    samples = read(tmp_path, "t.csv", content.replace("\t", ","), column="text")
    assert len(samples.requests) == 1 and "read as part of one cell" in samples.notes[0]


@pytest.mark.parametrize("content", ["gold,text\nbad,No\naverage,So", "text,gold\nNo,a\nSum,b"])
def test_a_last_row_of_data_is_not_taken_for_totals(tmp_path, content):
    samples = read(tmp_path, "t.csv", content, column="text", label_column="gold")
    assert (len(samples.requests), samples.notes) == (2, [])


def test_a_lone_record_is_not_taken_for_the_list_in_it(tmp_path):
    content = '{"text": "a", "entities": [{"text": "b"}, {"text": "c"}]}'
    assert texts_of(read(tmp_path, "t.jsonl", content, column="text")) == ["a"]
