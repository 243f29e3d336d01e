"""Quotes in files that quote their cells, and in files that do not."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xrun.errors import UsageError
from xrun.io.records import NO_DELIMITER, RecordReader


def read(text, delimiter="\t"):
    reader = RecordReader(io.StringIO(text, ""), delimiter, 1, "It")
    return [record.cells for record in reader.records()], reader.warning


@pytest.mark.parametrize(("delimiter", "end"), [("\t", "\n"), ("\t", "\r\n"), ("|", "\n")])
@pytest.mark.parametrize("after", [[], ["x"]])
@pytest.mark.parametrize(
    "cells",
    [
        ['"Best buy', "Too heavy", 'It is 13"', "Fine"],
        ['"Opens', 'closes"', '"Again', '"Whole"'],
        ['"Never closed', "Fine"],
        ['"Great," she said', "Fine"],
        ['"Whole"', *["Fine"] * 100, 'It is 13"'],
        ['"', '"'],
    ],
)
def test_each_line_of_an_unquoted_file_is_a_row(cells, after, delimiter, end):
    rows = [[str(number), cell, *after] for number, cell in enumerate(["text", *cells])]
    assert read("".join(delimiter.join(row) + end for row in rows), delimiter)[0] == rows


@given(
    st.lists(st.lists(st.text('a \t"\n', max_size=6), min_size=3, max_size=3)),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_spreadsheet_writes_comes_back(rows, quoting):
    rows, file = [["a", "b", "c"], *rows], io.StringIO()
    csv.writer(file, delimiter="\t", quoting=quoting).writerows(rows)
    assert read(file.getvalue()) == (rows, "")


@pytest.mark.parametrize("cell", ["Two\nlines", "def f():\n\treturn 1", 'A "b"\nc\td', "a\tb"])
def test_quoted_cells_with_unix_line_ends_stay_whole(cell):
    rows, file = [["id", "text"], ["1", cell], ["2", "b"]], io.StringIO()
    csv.writer(file, delimiter="\t", lineterminator="\n").writerows(rows)
    assert read(file.getvalue())[0] == rows


@pytest.mark.parametrize(
    ("text", "delimiter"),
    [('text\n"Best\n13"\n', NO_DELIMITER), ('a\tb\tc\n1\t"Best\n2\t13"\n', "\t")],
)
def test_lines_that_may_be_rows_are_not_joined_in_silence(text, delimiter):
    assert read(text, delimiter)[1].startswith("Lines 2 to 3 of It were read as one row")


def test_short_rows_are_not_joined_in_silence():
    assert read('a\tb\n"Best\nok\n13"\n')[1].startswith("Lines 2 to 4 of It were read as one row")


def test_a_header_with_another_line_end_changes_no_row():
    rows = '1\t"Best\n2\tok\n3\t13"\n'
    assert read(f"a\tb\r\n{rows}") == read(f"a\tb\n{rows}")


def test_a_file_that_quotes_must_close_its_quotes():
    with pytest.raises(UsageError, match="row at line 4"):
        read('id\ttext\n1\t"Two\nlines"\n2\t"Cut')
