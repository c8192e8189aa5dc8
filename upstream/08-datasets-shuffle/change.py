from pathlib import Path

from anchors import Source

PROJECT = "datasets"
FAILS_WITH = "AssertionError|IndexError|^assert "

SHUFFLE = "BufferShuffledExamplesIterable"


def edit(tree: Path) -> None:
    source = Source(tree / "src/datasets/iterable_dataset.py")
    source.at(SHUFFLE).before('''
        class _ShuffleReplay:
            """Keeps the state from which a shuffle buffer can be rebuilt, without storing its rows.

            A round fills the buffer, permutes it and yields part of it. The state is the start of the round that read
            the oldest row in the buffer, and the number of rows yielded since. A replay from there has placeholders
            for older rows. All of those had left the buffer, so they are dropped with the rest that was yielded.
            """

            def __init__(self, source: _BaseExamplesIterable, rng: np.random.Generator, state_dict: Optional[dict]):
                self.source, self.rng, self.state_dict = source, rng, state_dict
                self.num_placeholders = self.num_to_drop = self.num_yielded = self.round = 0
                if not state_dict:
                    return
                if saved := state_dict["shuffle_buffer"]:
                    source.load_state_dict(saved["source_state"])
                    rng.bit_generator.state = saved["rng_state"]
                    self.num_placeholders, self.num_to_drop = saved["num_kept"], saved["num_yielded"]
                elif old_state := {key: value for key, value in state_dict.items() if value is not None}:
                    logger.warning("This state dict predates resumable shuffling: the examples in its buffer are lost.")
                    source.load_state_dict(old_state)
                    state_dict.update(dict.fromkeys(old_state))
                self.row_rounds = np.zeros(self.num_placeholders, dtype=int)  # the round that read each buffered row
                self.round_starts = {0: (self._snapshot(self.num_placeholders), 0)}

            def _snapshot(self, num_kept: int) -> dict:
                rng_state = self.rng.bit_generator.state
                return {"source_state": self.source.state_dict(), "rng_state": rng_state, "num_kept": num_kept}

            def permuted(self, indices: np.ndarray, num_leaving: int) -> None:
                """Follow a round in which the first `num_leaving` of `indices` leave the buffer."""
                if not self.state_dict:
                    return
                new_rows = np.full(len(indices) - len(self.row_rounds), self.round)
                row_rounds = np.concatenate([self.row_rounds, new_rows])
                self.oldest = int(row_rounds.min())
                self.row_rounds = row_rounds[indices[num_leaving:]]
                self.round += 1
                self.round_starts = {i: start for i, start in self.round_starts.items() if i >= self.oldest}
                self.round_starts[self.round] = (self._snapshot(len(self.row_rounds)), self.num_yielded + num_leaving)

            def advance(self, num_rows: int) -> bool:
                """Count rows that leave the buffer. Returns False for those yielded before the state was saved."""
                self.num_yielded += num_rows
                if self.num_yielded <= self.num_to_drop:
                    return False
                if self.state_dict:
                    snapshot, yielded_before = self.round_starts[self.oldest]
                    self.state_dict["shuffle_buffer"] = {**snapshot, "num_yielded": self.num_yielded - yielded_before}
                return True
    ''')
    source.at(f"{SHUFFLE}._init_state_dict", "_original_state_dict").delete()
    source.at(f"{SHUFFLE}._init_state_dict", "self._state_dict =").replace("""
        # The source's keys let older state dicts load. With None for every value, the state of a DataLoader worker also
        # fits the unsharded pipeline, which is given it first and may have more input shards.
        self._state_dict = dict.fromkeys([*self.ex_iterable._init_state_dict(), "shuffle_buffer"])
    """)
    source.at(f"{SHUFFLE}.load_state_dict").delete()

    examples, tables = f"{SHUFFLE}.__iter__", f"{SHUFFLE}._iter_arrow"
    for method in (examples, tables):
        source.at(method, "rng = ").after("replay = _ShuffleReplay(self.ex_iterable, rng, self._state_dict)")
        source.at(method, "current_len = 0").swap("0", "replay.num_placeholders")
        source.at(method, "rows_to_yield =").after("replay.permuted(indices, rows_to_yield)")
        source.at(method, "indices =", which=(2, 2)).after("replay.permuted(indices, current_len)")
    source.at(examples, "mem_buffer = []").swap("[]", "[None] * replay.num_placeholders")
    for number in (1, 2):
        source.at(examples, "yield mem", which=(number, 2)).wrap("if replay.advance(1):")
    source.at(tables, "tables.append").before("""
        if not tables and replay.num_placeholders:
            tables.append(pa_table.take(pa.nulls(replay.num_placeholders, pa.int64())))
    """)
    source.at(tables, "yield key").wrap("if replay.advance(rows_to_yield):")
    source.at(tables, "yield last_key").wrap("if replay.advance(current_len):")

    for method in ("IterableDataset.state_dict", "IterableDataset.load_state_dict"):
        source.at(method).drop_line("shuffle buffers")
        source.at(method).swap("two cases", "one case")
        source.at(method).swap("2. ", "- ")
