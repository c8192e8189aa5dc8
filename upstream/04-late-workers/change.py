from pathlib import Path

from anchors import Source

PROJECT = "accelerate"


def edit(tree: Path) -> None:
    source = Source(tree / "src/accelerate/data_loader.py")
    source.at("DataLoaderAdapter.__init__", "if hasattr(").replace("""
        # Asking for a state here would start the workers and draw an order before the processes agree on one.
        self.dl_state_dict = None
    """)
    source.at("DataLoaderAdapter.state_dict", "return").before("""
        if self.dl_state_dict is None:
            return self.base_dataloader.state_dict()
    """)
    source.at("DataLoaderShard.__iter__").before("""
        def state_dict(self):
            state_dict = super().state_dict()
            if self.dl_state_dict is None:
                # Taking a state before the first batch has started an iterator. Loading that state discards it, so that
                # `__iter__` draws the order again once the generators are synchronized.
                self.load_state_dict(state_dict)
            return state_dict
    """)
