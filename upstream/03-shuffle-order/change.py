from pathlib import Path

from anchors import Source

PROJECT = "accelerate"


def edit(tree: Path) -> None:
    source = Source(tree / "src/accelerate/data_loader.py")
    source.at("DataLoaderStateMixin.end").after("""
        def _record_epoch(self, iteration):
            "Notes what decides the order of epoch `iteration`. Must run before that order is drawn."
            generator = getattr(self, "synchronized_generator", None)
            generator_state = None if generator is None else generator.get_state()
            owner = getattr(self, "_skipped_from", self)
            owner._epoch_state = {"iteration": iteration, "generator": generator_state}
            if owner is not self:
                # This dataloader stands in for the prepared one, which is the one that is saved and iterated next.
                owner.iteration = iteration

        def _restore_epoch(self, epoch_state):
            "Makes the next iteration draw the order that `_record_epoch` noted."
            pending_state = getattr(self, "next_iter_state", None)
            if pending_state and pending_state.get("_iterator_finished"):
                # torchdata rebuilds a finished iterator just to discard it, which can draw an order. Do that first.
                self.base_dataloader.state_dict()
            self._epoch_state = epoch_state
            self.set_epoch(epoch_state["iteration"])
            generator = getattr(self, "synchronized_generator", None)
            if generator is not None and epoch_state["generator"] is not None:
                generator.set_state(epoch_state["generator"])
    """)
    for method in ("DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__"):
        source.at(method, "self.set_epoch(").after("self._record_epoch(self.iteration)")
        source.at(method, "end_of_dataloader = True").after("self._record_epoch(self.iteration + 1)")
    source.at("skip_first_batches", "dataset = ").before('original = getattr(dataloader, "_skipped_from", dataloader)')
    for loader in ("DataLoaderDispatcher", "DataLoaderShard"):
        source.at("skip_first_batches", f"= {loader}(").after("dataloader._skipped_from = original")

    source = Source(tree / "src/accelerate/checkpointing.py")
    source.at("save_accelerator_state", '"use_stateful_dataloader"').after("""
        if hasattr(dataloader, "_epoch_state"):
            output_epoch_file = output_dir.joinpath(f"dl_epoch_{i}.bin")
            save(dataloader._epoch_state, output_epoch_file, save_on_each_node=save_on_each_node)
    """)
    source.at("load_accelerator_state", '"use_stateful_dataloader"').after("""
        input_epoch_file = input_dir.joinpath(f"dl_epoch_{i}.bin")
        if hasattr(dataloader, "_restore_epoch") and input_epoch_file.exists():
            dataloader._restore_epoch(load(input_epoch_file))
    """)
