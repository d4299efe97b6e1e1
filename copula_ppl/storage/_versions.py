"""The format's version, and the migration from each earlier version.

Every release opens the files of all earlier ones. A change to a stored state (its tag, the name or the meaning of a
field, or the name of a NumPyro site) raises `FORMAT_VERSION`, and adds a frozen function to `MIGRATIONS`. Renaming or
moving a class needs neither, and nor does a new field whose default reproduces the old behaviour.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from copula_ppl.storage import _format_1, _format_2, _format_3
from copula_ppl.storage._records import Content, parse_document

FORMAT_VERSION = 4

MIGRATIONS: dict[int, Callable[[Content], None]] = {
    1: _format_1.migrate_content,
    2: _format_2.migrate_content,
    3: _format_3.migrate_content,
}
"""By version, a function that rewrites the content of that version, in place, as that of the next."""


def read_content(version: int, document: dict[str, Any], arrays: list[np.ndarray]) -> Content:
    """Return the content of a file of any `version` in the current format."""
    content = parse_document(_format_1.convert_document(document) if version == 1 else document, arrays)
    for source_version in range(version, FORMAT_VERSION):
        MIGRATIONS[source_version](content)
    return content
