"""`phonoprint schema`: print the AsyncAPI document or the JSON Schema of the messages."""

import sys
from enum import StrEnum
from typing import Annotated

from typer import Argument

from phonoprint.daemon.cli.options import ConfigOption
lazy from phonoprint.daemon.settings import load_settings
lazy from phonoprint.schemas.documents import render_document


class Document(StrEnum):
    """The documents that `schema` prints."""

    asyncapi = "asyncapi"
    json_schema = "json-schema"


def schema(
    document: Annotated[Document, Argument(help="The document to print.")] = Document.asyncapi,
    config: ConfigOption = None,
) -> None:
    """Print the AsyncAPI document, under your namespace, or the messages' JSON Schema."""
    file_name = "asyncapi.json" if document is Document.asyncapi else "messages.schema.json"
    sys.stdout.write(render_document(file_name, load_settings(config).names))
