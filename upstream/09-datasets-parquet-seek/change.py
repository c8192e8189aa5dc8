from pathlib import Path

from anchors import Source

PROJECT = "datasets"

SOURCE = "ArrowExamplesIterable"
READER = "Parquet._generate_tables"


def edit(tree: Path) -> None:
    source = Source(tree / "src/datasets/iterable_dataset.py")
    source.at(f"{SOURCE}.__iter__").before('''
        def _generate_tables(self, gen_kwargs: dict, num_rows_seen: int) -> Iterator[tuple[Key, pa.Table]]:
            """The tables of one shard. A reader may put blank rows in place of those that will be dropped anyway."""
            if num_rows_seen and "num_rows_seen" in inspect.signature(self.generate_tables_fn).parameters:
                gen_kwargs = {**gen_kwargs, "num_rows_seen": num_rows_seen}
            return self.generate_tables_fn(**gen_kwargs)
    ''')
    for method in ("__iter__", "_iter_arrow"):
        source.at(f"{SOURCE}.{method}", "self.generate_tables_fn(").swap(
            "generate_tables_fn(**gen_kwags)", "_generate_tables(gen_kwags, shard_example_idx_start)"
        )

    parquet = Source(tree / "src/datasets/packaged_modules/parquet/parquet.py")
    parquet.at(READER).before('''
        @staticmethod
        def _skip_row_groups(fragment, num_rows_seen: int):
            """The fragment without its leading row groups that were seen whole, and the number of rows in those."""
            row_groups = list(fragment.row_groups)
            num_skipped = 0
            while row_groups and num_skipped + row_groups[0].num_rows <= num_rows_seen:
                num_skipped += row_groups.pop(0).num_rows
            return fragment.subset(row_group_ids=[row_group.id for row_group in row_groups]), num_skipped
    ''')
    parquet.at(READER).swap("row_groups_list):\n        if", "row_groups_list, num_rows_seen=0):\n        if")
    parquet.at(READER, "batch_size = ").after("""
        # The footer counts the rows before a filter, and the state counts those after it.
        if num_rows_seen and filter_expr is None and file_idx == 0:
            parquet_fragment, num_skipped = self._skip_row_groups(parquet_fragment, num_rows_seen)
            yield Key(file_idx, -1), pa.table({"skipped": pa.nulls(num_skipped)})
    """)
