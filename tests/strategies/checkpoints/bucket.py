"""An object store for several processes: ``bucket://FOLDER/KEY``, kept as flat files in ``FOLDER/objects``.

As on S3, it has no folders and no rename, an object appears whole when it is closed, and listings are cached.
"""

import os
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec
from fsspec.spec import AbstractBufferedFile

from lightning_rec._common.files import replacing


def make_bucket(folder):
    (folder / "objects").mkdir()
    return f"bucket://{quote(str(folder), safe='').replace('%', '+')}"


def _objects(path):
    return Path(unquote(path.partition("/")[0].replace("+", "%"))) / "objects"


def _file(path):
    return _objects(path) / quote(path.partition("/")[2], safe="")


def keys(url):
    return sorted(
        unquote(name) for name in os.listdir(_objects(url.removeprefix("bucket://"))) if "partial" not in name
    )


class _Object(AbstractBufferedFile):
    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.parts.append(self.buffer.getvalue())
        if final and self.autocommit:
            self.commit()

    def commit(self):
        Bucket.before_change("put", self.path)
        with replacing(_file(self.path)) as partial:
            partial.write_bytes(b"".join(self.parts))

    def _fetch_range(self, start, end):
        return _file(self.path).read_bytes()[start:end]


class Bucket(fsspec.AbstractFileSystem):
    protocol = "bucket"

    @staticmethod
    def before_change(action, path):
        """For tests to replace."""

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def _sizes(self, path):
        bucket = path.partition("/")[0]
        if bucket not in self.dircache:
            self.dircache[bucket] = {}
            for key in keys(bucket):
                try:
                    self.dircache[bucket][f"{bucket}/{key}"] = _file(f"{bucket}/{key}").stat().st_size
                except FileNotFoundError:
                    continue
        return self.dircache[bucket]

    def info(self, path, **kwargs):
        path = self._strip_protocol(path)
        if path in (sizes := self._sizes(path)):
            return {"name": path, "size": sizes[path], "type": "file"}
        if "/" not in path or any(key.startswith(f"{path}/") for key in sizes):
            return {"name": path, "size": 0, "type": "directory"}
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **kwargs):
        path = self._strip_protocol(path)
        below = [key.removeprefix(f"{path}/") for key in self._sizes(path) if key.startswith(f"{path}/")]
        entries = [self.info(name) for name in {f"{path}/{key.partition('/')[0]}" for key in below} or [path]]
        return entries if detail else [entry["name"] for entry in entries]

    def _open(self, path, mode="rb", **kwargs):
        return _Object(self, path, mode, autocommit=kwargs["autocommit"])

    def _rm(self, path):
        path = self._strip_protocol(path)
        Bucket.before_change("delete", path)
        _file(path).unlink(missing_ok=True)
        self.invalidate_cache()

    def mv(self, *args, **kwargs):
        raise NotImplementedError("an object store cannot rename")


fsspec.register_implementation("bucket", Bucket, clobber=True)
