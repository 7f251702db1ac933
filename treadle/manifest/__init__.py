"""Manifests: reading them, asking about their ops, building them, and loading what was built."""

from treadle.manifest.calls import Call
from treadle.manifest.entry import Entry
from treadle.manifest.library import Library, load_library
from treadle.manifest.questions import describe_call, route
from treadle.manifest.reading import Manifest, read_manifest
