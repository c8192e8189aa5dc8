"""Files in the formats that `datasets` streams, and ways to count how much of them is read."""

import contextlib
import gzip
import json
import random
import re
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem


def rows(count, first=0, width=40):
    """Rows of uneven length that do not compress."""
    noise = random.Random(first)
    return [{"id": first + row, "text": noise.randbytes(width // 2 + row % 7).hex()} for row in range(count)]


def lines(records, ending="\n"):
    return "".join(json.dumps(record) + ending for record in records).encode()


def write_jsonl(path, records, group):
    path.write_bytes(lines(records))


def write_gzip(path, records, group):
    path.write_bytes(gzip.compress(lines(records)))


def write_parquet(path, records, group):
    table = pa.Table.from_pylist(records)
    long_texts = len(records[0]["text"]) > 100  # Their statistics would make the footer a large part of the file.
    pq.write_table(table, path, row_group_size=group, compression="none", write_statistics=not long_texts)


def write_arrow(path, records, group, layout=pa.ipc.new_stream):
    table = records if isinstance(records, pa.Table) else pa.Table.from_pylist(records)
    with layout(str(path), table.schema) as file:
        file.write_table(table, group)


def write_feather(path, records, group):
    write_arrow(path, records, group, pa.ipc.new_file)


# For each suffix, the name of the library's builder and our writer.
FORMATS = {
    "jsonl": ("json", write_jsonl),
    "jsonl.gz": ("json", write_gzip),
    "parquet": ("parquet", write_parquet),
    "arrow": ("arrow", write_arrow),
    "feather": ("arrow", write_feather),
}
SEEKABLE = ["jsonl", "parquet", "arrow", "feather"]


def write(folder, suffix, count, files=1, group=7, width=40):
    """Returns the paths of `files` files with `count` rows each."""
    paths = [folder / f"part{number}.{suffix}" for number in range(files)]
    for number, path in enumerate(paths):
        FORMATS[suffix][1](path, rows(count, number * count, width), group)
    return paths


def stream(paths, cache, chunksize=500, **options):
    """What `load_dataset(..., streaming=True)` returns. That function would also report the use to the Hub."""
    name = FORMATS[Path(paths[0]).name.partition(".")[2]][0]
    if name == "json":
        options["chunksize"] = chunksize
    builder = datasets.load_dataset_builder(name, data_files=list(map(str, paths)), cache_dir=str(cache), **options)
    return builder.as_streaming_dataset("train")


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        body = self._answer()
        self.server.sent += len(body)
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def _answer(self):
        data = (self.server.folder / Path(self.path).name).read_bytes()
        if self.server.ignores_ranges:
            return self._answer_whole(data)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        body = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
        self.send_response(206 if wanted else 200)
        if wanted:
            self.send_header("Content-Range", f"bytes {wanted[1]}-{int(wanted[1]) + len(body) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def _answer_whole(self, data):
        self.send_response(200)
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            data = gzip.compress(data)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def log_message(self, *_):
        pass


class _RemoteFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        with self.fs.request(self.path, headers={"Range": f"bytes={start}-{end - 1}"}) as response:
            return response.read()


class Served(AbstractFileSystem):
    """Reads `served://host/name` over HTTP, in small blocks."""

    protocol = "served"
    _opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request(self, path, **options):
        return self._opener.open(urllib.request.Request(f"http://{self._strip_protocol(path)}", **options))

    def info(self, path, **_):
        with self.request(path, method="HEAD") as response:
            return {"name": self._strip_protocol(path), "type": "file", "size": int(response.headers["Content-Length"])}

    def _open(self, path, mode="rb", **_):
        return _RemoteFile(self, path, mode, block_size=8192)


@contextlib.contextmanager
def serving(folder, ignores_ranges=False):
    """A server on this machine. Its `sent` counts the bytes that it has served."""
    fsspec.register_implementation("served", Served, clobber=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder = folder
        server.sent = 0
        server.ignores_ranges = ignores_ranges
        server.address = f"127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
