"""Tables and images in forms that people have."""

import datetime
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import ExifTags, Image

import jitnet as jn
from jitnet.data.tables import files
from jitnet.data.tables import table as tables
from jitnet.data.tables.cells import TextStyle, parse_number
from jitnet.data.tables.files import TableFile
from tests.cli.support import NAMES, jitnet, metrics, predictions, sales, write
from tests.cli.test_averaging import columns
from tests.cli.test_tables import prepared, train

QUICKLY = ("--quick", "--epochs", 1)


def read(text):
    Path("data.csv").write_text(text, "utf-8")
    table = tables.joined(TableFile("data.csv", TextStyle()).pieces())
    return {column.name: [*map(column.text_at, range(len(table)))] for column in table.columns}


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("₹12,34,567.50", 1234567.5),
        ("1,00,000", 1e5),
        (" $-   ", 0),
        ("-  €", 0),
        ("1_000", 1000),
        ("1_12", None),
        ("-", None),
    ],
)
def test_numbers(text, number):
    np.testing.assert_equal(parse_number(text.strip(), "."), np.nan if number is None else number)


def test_underscores_do_not_join_classes_or_categories():
    data = prepared(columns(plot=["1_12", "11_2"] * 9, y=["2_1", "21", "2_1"] * 6), target="y", task="classification")
    assert data.recipe.target.classes == ["21", "2_1"]
    assert sorted(data.recipe.inputs.categories[0].values) == ["11_2", "1_12"]


@pytest.mark.parametrize(
    "text",
    [
        "  a    b\n   1.5   2\n  -3     4 \n 5 6\n",
        "a,b\n,kg\n1.5,2\n-3,4\n5,6\n",
        "a,b\n-,%\n1.5,2\n-3,4\n5,6\n",
        "a,b\n[1/s],1\n1.5,2\n-3,4\n5,6\n",
        "a,b,,\n1.5,2,,\n-3,4,,\n5,6,,\n",
    ],
)
def test_layouts(text):
    assert read(text) == {"a": ["1.5", "-3", "5"], "b": ["2", "4", "6"]}


def test_spaces_within_one_column_stay():
    assert read("y\n1 234\n2 345\n3 456\n") == {"y": ["1 234", "2 345", "3 456"]}
    assert list(read('18.0   8   307.0\t"big car"\n15.0   8   350.0\t"small car"\n').values())[2:] == [
        ["307", "350"],
        ["big car", "small car"],
    ]


def test_titles_above_a_header_of_years():
    table = read('"Source","Survey",\n\n"Place","2010","2011","2012","2013",\n' + '"A","7","9","4","5",\n' * 9)
    assert list(table) == ["Place", "2010", "2011", "2012", "2013"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n5,6\n3,4,,9\n7,8\n", "line 4 has more cells"),
        ("a,b\n1,2\n\n5,6,,\n3,4,,,,,,,,9\n7,8\n8,9\n", "line 5 has more cells"),
        ("% a note\n@RELATION demo\n@ATTRIBUTE a numeric\n@DATA\n1\n", "is an ARFF file"),
        ("PK\3\4 and no more", "cannot be read as a workbook"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(jn.FileFormatError, match=message):
        read(text)


def test_stand_ins_and_codes_get_notes():
    x = np.random.default_rng(0).uniform(1, 900, 60).round(1)
    ticket = [f"PC {index}" if index % 6 == 0 else 340_000 + 7 * index for index in range(60)]
    rows = columns(gas=np.where(x < 99, -200, x), ticket=ticket, capped=np.minimum(x // 7, 99), y=x)
    notes = "\n".join(prepared(rows, target="y").notes)
    assert "Taken as missing values: -200 in gas." in notes
    assert "99 in capped" not in notes
    assert "ticket (an ID" in notes
    assert "Taken as" not in "\n".join(prepared(rows, target="y", missing=["-200"]).notes)


def test_two_digit_years_take_the_century_of_the_training_dates():
    years = np.arange(1940, 2000)
    train(columns(born=[f"15/06/{year}" for year in years], age=2025.5 - years), "--target", "age", "--quick")
    short, full = jn.load_predictor("run").predict({"born": ["15/06/55", "15/06/1955"]})
    assert short == full == pytest.approx(70.5, abs=3)


def test_a_workbook_gives_what_its_csv_gives():
    book, rows = openpyxl.Workbook(), sales()
    sheet = book.create_sheet("Sales 2024")
    sheet["B2"] = "Monthly report"
    sheet.append([None, *NAMES])
    kinds = (int, datetime.date.fromisoformat, str, float, float, str, float, str)
    for row in rows:
        sheet.append([None, *(None if cell == "NA" else kind(cell) for kind, cell in zip(kinds, row, strict=True))])
    other = book.create_sheet("Other")
    for row in [["size", "price"], [1, 2], [3, "oops"], *([size, size / 2] for size in range(9))]:
        other.append(row)
    book.save("data.xlsx")
    said = jitnet("train", "--data", "data.xlsx", "--target", "price", "--out", "book", *QUICKLY).stderr
    assert "the sheet 'Sales 2024' of 3" in said
    train([NAMES, *rows], "--target", "price", *QUICKLY)
    assert metrics("book") == metrics("run")
    assert predictions("run", "data.xlsx", "--sheet", "sales 2024") == predictions("run", "data.csv")
    for name, message in {
        "Other": "sheet 'Other', the column 'price' holds numbers, but line 3",
        "Othr": "mean 'Other'",
    }.items():
        assert message in jitnet("train", "--data", "data.xlsx", "--target", "price", "--sheet", name, code=1).stderr
    assert "is not one" in jitnet("predict", "run", "data.csv", "--sheet", "Other", code=1).stderr


def test_a_long_read_shows_progress(monkeypatch):
    monkeypatch.setattr(tables, "_SECONDS_OF_SILENCE", -1)
    assert "Reading " in train([NAMES, *sales()], "--target", "price", "--print-config").stderr


def save_images(make, suffix, **options):
    for label in (0, 1):
        Path(f"images/{label}").mkdir(parents=True)
        for index in range(6):
            Image.fromarray(make(label, index)).save(f"images/{label}/{index}.{suffix}", **options)


@pytest.mark.parametrize(
    ("dtype", "step", "suffix"),
    [("float32", 0.001, "tif"), ("float32", -40.0, "tif"), ("int32", 10**6, "tif"), ("uint16", 3, "png")],
)
def test_deep_images_keep_their_content_and_their_brightness(dtype, step, suffix):
    save_images(lambda label, index: (step * (np.eye(8) * 10 + 20 * label + index)).astype(dtype), suffix)
    x, y, _ = jn.read_images("images")
    wanted = (np.eye(8) * 10 + (20 * y + np.arange(12) % 6)[:, None, None]) * 255 / 35
    np.testing.assert_allclose(x[..., 0], wanted if step > 0 else 255 - wanted, atol=0.6)
    jitnet("train", "--data", "images", "--epochs", 1, "--out", "run")
    predictor = jn.load_predictor("run")
    np.testing.assert_allclose(predictor.predict_proba(f"images/1/0.{suffix}"), predictor.predict_proba(x[6:7]))


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_turned_images_have_their_upright_shape(suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_images(lambda *_: np.tile(np.arange(0, 240, 10, np.uint8), (12, 1)), suffix, exif=exif)
    x = jn.read_images("images")[0]
    np.testing.assert_allclose(x[0, :, :, 0], np.tile(np.arange(0, 240, 10), (12, 1)).T, atol=4)


def test_a_mistyped_tag_does_no_harm_and_a_damaged_image_is_named():
    tags = b"\x12\x01\3\0\1\0\0\0\6\0\0\0" + b"\x1a\x01\2\0\3\0\0\0ab\0\0"  # a resolution as text
    save_images(lambda *_: np.zeros((8, 16), np.uint8), "jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4))
    assert jn.read_images("images")[0].shape == (12, 16, 8, 1)
    Image.fromarray(np.eye(64, dtype=np.uint8) * 200).save(path := Path("images/0/bad.avif"))
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(jn.FileFormatError, match=r"bad\.avif cannot be read"):
        jn.read_images("images")


@pytest.mark.parametrize("delimiter", ",;")
def test_wide_files_are_read_as_narrow_ones_are(delimiter, monkeypatch):
    rows = [NAMES, *sales(), [], NAMES, ["1_2", "", ' a "b"', "inf", " 3 ", "", "1,5", "x\ny"]]
    pd.DataFrame(sales(), columns=NAMES).to_csv("plain.csv", index=False)
    duckdb.sql("COPY (FROM 'plain.csv') TO 'data.parquet'")
    write(
        "data.csv",
        [[cell.replace(".", ",") for cell in row] for row in rows] if delimiter == ";" else rows,
        delimiter=delimiter,
    )

    def contents():
        found = [
            tables.joined(TableFile(f"data.{kind}", TextStyle(), ["price"]).pieces()) for kind in ("csv", "parquet")
        ]
        return [(each.skipped, [(c.name, c.numbers, c.each_text(str, "")) for c in each.columns]) for each in found]

    narrow = contents()
    monkeypatch.setattr(files, "_MOST_COLUMNS", 3)
    np.testing.assert_equal(contents(), narrow)
    with pytest.raises(jn.FileFormatError, match="line 4 has more cells"):
        read("a,b,c,d\n1,2,3,4\n1,2,3,4\n1,2,3,4,,5\n1,2,3,4\n")
