"""Deterministic images for the benchmarks. Each is created on first use."""

import os
import random
from collections.abc import Callable
from pathlib import Path

from lab import run_command
from lab.programs import GIB, MIB

from .resources import Image

COMPRESSORS = {
    "gzip": ("gz", "-6"),
    # The default dictionary size, without the default level's 30 s of compression.
    "xz": ("xz", "--lzma2=preset=1,dict=8MiB"),
    "zstd": ("zst", "-3"),
    "bzip2": ("bz2", "-9"),
}
"""The file suffix and the level flag of each compressor."""
SPARSE_SIZE = 8 * GIB
DATA_BYTES = 400 * MIB
COMPRESSIBLE_BYTES = 48 * MIB

_BLOCK_BYTES = 4096


class ImageCache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def get_sparse_image(self) -> Image:
        """A raw image with 100 data extents, of which one is at each end."""

        def write_image(path: Path) -> None:
            generator, length = random.Random(0), DATA_BYTES // 100
            offsets = range(length, SPARSE_SIZE - length, length)
            with path.open("wb") as file:
                for start in 0, *sorted(generator.sample(offsets, 98)), SPARSE_SIZE - length:
                    file.seek(start)
                    file.write(generator.randbytes(length))

        path = self._get_or_create_file("sparse.raw", write_image)
        return Image(path, str(path), "raw")

    def get_dense_image(self, number: int = 0, length: int = DATA_BYTES) -> Image:
        """A qcow2 image that is full of incompressible data."""

        def write_image(path: Path) -> None:
            generator, raw = random.Random(number), path.with_suffix(".raw")
            with raw.open("wb") as file:
                file.writelines(generator.randbytes(MIB) for _ in range(length // MIB))
            run_command("qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, path)
            raw.unlink()

        path = self._get_or_create_file(f"dense{number}-{length}.qcow2", write_image)
        return Image(path, str(path))

    def get_compressible_image(self) -> Image:
        """A raw image whose blocks hold text, incompressible data or zeros, like a system disk."""

        def write_image(path: Path) -> None:
            generator = random.Random(0)
            words = [
                generator.randbytes(generator.randint(1, 6)).hex().encode() for _ in range(2000)
            ]
            block_generators: list[Callable[[], bytes]] = [
                lambda: b" ".join(generator.choices(words, k=_BLOCK_BYTES // 6)).ljust(
                    _BLOCK_BYTES
                )[:_BLOCK_BYTES],
                lambda: generator.randbytes(_BLOCK_BYTES),
                lambda: bytes(_BLOCK_BYTES),
            ]
            blocks = generator.choices(
                block_generators, weights=(6, 2, 2), k=COMPRESSIBLE_BYTES // _BLOCK_BYTES
            )
            path.write_bytes(b"".join(block() for block in blocks))

        uncompressed = self._get_or_create_file("mixed.raw", write_image)
        return Image(uncompressed, str(uncompressed), "raw")

    def get_compressed_image(self, compressor: str) -> Image:
        uncompressed = self.get_compressible_image().uncompressed_path
        suffix, level = COMPRESSORS[compressor]
        compressed = self._get_or_create_file(
            f"mixed.raw.{suffix}", lambda _: run_command(compressor, "-qk", level, uncompressed)
        )
        return Image(uncompressed, str(compressed), "raw", compressor)

    def _get_or_create_file(self, name: str, write_image: Callable[[Path], object]) -> Path:
        path = self._directory / name
        if not path.exists():
            write_image(path)
            # Otherwise the kernel's writeback would run during a measurement.
            with path.open("rb") as file:
                os.fsync(file.fileno())
        return path
