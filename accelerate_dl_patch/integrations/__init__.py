"""All that knows an outside library or back end. The core imports nothing from here.

Each has a file or a folder, and a row below, which adds it to a table of the core. No library is imported before the
script has imported it.

    a loader that is iterated as it is    `LoaderAdapter`    sources/adapted/adapter.py
    a kind of `IterableDataset`           `StreamKind`       sources/stream/kind.py
    a sign that data is split by rank     `DatasetLibrary`   preparing/library.py
    a type that a checkpoint can hold     `Codec`            checkpoint/codecs.py
    objects that are not taken apart      `SealedLibrary`    state/walk.py
    an error that is worth a retry        `PASSING_ERRORS`   sources/faults.py
    a name that `apply()` replaces        `PatchGroup`       patches.py
"""

from ..checkpoint.codecs import CODECS
from ..loaders.skip import WRAPPER_SKIPS
from ..preparing.library import LIBRARIES
from ..sources.adapted.adapter import ADAPTERS
from ..sources.faults import PASSING_ERRORS
from ..sources.stream.kind import KINDS
from ..sources.workers import WORKER_IMPORTS
from ..state.snapshot import PLAIN_CLASSES
from ..state.walk import SEALED_LIBRARIES
from . import dcp, deepspeed, megatron, ulysses, xla
from .codecs import DATASETS_KEY, LIBRARY_CODECS, maker_of_keys
from .datapipes import DataPipeKind
from .datasets import tables
from .datasets.kind import DatasetsKind
from .datasets.library import SEALED, DatasetsLibrary
from .energon import EnergonAdapter
from .litdata.adapters import LitDataAdapter, LitDatasetAdapter
from .litdata.datasets import LitDataLibrary
from .mosaic import MosaicAdapter, MosaicLibrary
from .network import NETWORK_ERRORS
from .nodes import NodesAdapter
from .webdataset.adapter import WebDatasetAdapter, WebDatasetLibrary

# In each of these three, the first that matches is used.
ADAPTERS.extend([EnergonAdapter, MosaicAdapter, LitDataAdapter, LitDatasetAdapter, WebDatasetAdapter, NodesAdapter])
KINDS.extend([DataPipeKind(), DatasetsKind()])
LIBRARIES.extend([WebDatasetLibrary(), MosaicLibrary(), LitDataLibrary(), DatasetsLibrary()])

CODECS.update(LIBRARY_CODECS)
PASSING_ERRORS.extend(NETWORK_ERRORS)
PLAIN_CLASSES[DATASETS_KEY] = maker_of_keys
SEALED_LIBRARIES.append(SEALED)
WRAPPER_SKIPS.extend([xla.skip, ulysses.skip])
WORKER_IMPORTS.append(__name__)

PATCHES = (tables.PATCHES, dcp.PATCHES, deepspeed.PATCHES, ulysses.PATCHES, megatron.PATCHES, xla.PATCHES, xla.PLACING)
