"""`torchdata.nodes`."""

from typing import Any

from .adapter import LoaderAdapter, derives_from


class NodesAdapter(LoaderAdapter):
    @classmethod
    def matches(cls, loader: Any) -> bool:
        return derives_from(loader, "torchdata.nodes", "Loader")

    def state_between_epochs(self) -> Any:
        # Only then does a loaded state from after the end lead into the next epoch.
        return self.loader.state_dict() if self.loader.restart_on_stop_iteration else None
