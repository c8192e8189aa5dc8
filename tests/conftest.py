import importlib
import os

import hypothesis

os.environ.update(
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0"),
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    TOKENIZERS_PARALLELISM="false",
    LITDATA_DISABLE_VERSION_CHECK="1",
    AWS_EC2_METADATA_DISABLED="true",
)

# Ranks are forked from this process, so what it has imported costs them nothing.
for module in ("torch._dynamo", "torchdata.stateful_dataloader", "accelerate_dl_patch.patching.table"):
    importlib.import_module(module)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
