from pathlib import Path

from anchors import Source

PROJECT = "accelerate"


def edit(tree: Path) -> None:
    source = Source(tree / "src/accelerate/checkpointing.py")
    source.at("save_accelerator_state").before('''
        def _dataloader_state_name(dataloader_index: int, process_index: int) -> str:
            """Names the file for one process's state of a dataloader. Like dataloader 0, process 0 has no suffix."""
            dataloader_suffix = f"_{dataloader_index}" if dataloader_index > 0 else ""
            process_suffix = f"_rank{process_index}" if process_index > 0 else ""
            return f"dl_state_dict{dataloader_suffix}{process_suffix}.bin"
    ''')
    for function in ("save_accelerator_state", "load_accelerator_state"):
        source.at(function, "state_dict_name =").replace(
            "dataloader_state_dict_name = _dataloader_state_name(i, process_index)"
        )
    source.at("load_accelerator_state", "state_dict_file =").after("""
        main_process_file = input_dir.joinpath(_dataloader_state_name(i, 0))
        if not input_dataloader_state_dict_file.exists() and main_process_file.exists():
            logger.warning(
                f"{input_dir} has no state of dataloader {i} for process {process_index}, so it loads "
                f"{main_process_file.name}. The checkpoint was saved by fewer processes, by the main process alone "
                "or by an older version of Accelerate. With an iterable dataset, samples may be repeated or skipped.",
                main_process_only=False,
            )
            input_dataloader_state_dict_file = main_process_file
    """)
