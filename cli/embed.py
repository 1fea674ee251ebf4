"""`jitnet embed`"""

from collections import Counter
from pathlib import Path
from typing import Any

import click
from jitnet.cli import options

import jitnet as jn
from jitnet.core.threads import using_threads


@click.command()
@click.argument("model")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o", "--out", required=True, type=options.OUTPUT_FILE, callback=options.in_a_folder, help="A .npy or a .csv file."
)
@click.option("--column", "columns", metavar="COLUMN", multiple=True, help="Of a table. Give two for pairs of texts.")
@click.option("--prompt", metavar="TEXT", help="To put before each text. [default: the model's]")
@click.option("--prompt-name", metavar="NAME", help="One of the model's own prompts, such as query.")
@options.together(options.precision, options.text_style, options.threads)
def embed(
    model: str, file: Path, out: Path, columns: tuple[str, ...], prompt: str | None, prompt_name: str | None,
    precision: str, threads: int | None, **style: Any,
) -> None:  # fmt: skip
    """Write a row for each line of FILE, or for each cell of a table's column: its embedding, or a classifier's logits.

    MODEL is a name on the Hugging Face Hub, such as sentence-transformers/all-MiniLM-L6-v2, or a folder or a file.
    """
    from jitnet.data.tables.cells import TextStyle
    from jitnet.runs.predict.embeddings import texts_in, write_embeddings
    from jitnet.runs.safe_text import say

    options.refuse_to_replace(out, file, model)
    if out.suffix.lower() not in (".npy", ".csv"):
        raise click.BadParameter("its name must end in .npy or .csv.", param_hint="--out")
    if len(columns) > 2:
        raise click.BadParameter("give one, or two for pairs of texts.", param_hint="--column")
    text_style = TextStyle(**{key: value for key, value in style.items() if value not in (None, ())})
    skipped = Counter[str]()
    count = sum(1 for _ in texts_in(file, columns, text_style, skipped))  # which finds any fault before the long part
    encoder = jn.load_encoder(model, precision=precision)
    with using_threads(threads):
        cut = write_embeddings(
            encoder, texts_in(file, columns, text_style), count, encoder._prompt(prompt, prompt_name), out
        )
    if skipped:
        say(f"Lines without a row: {', '.join(f'{number:,} ({kind})' for kind, number in skipped.items())}")
    if cut:
        say(encoder._describe_cut(cut, count))
    say(f"Wrote {count:,} rows of {encoder.width} values to {out}")
