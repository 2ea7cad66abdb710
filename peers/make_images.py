"""Writes tests/fixtures/images: a tiny file of every kind of image, and checksums of what transformers makes of it."""

import argparse
import io
import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from transformers import Qwen2VLImageProcessor
from transformers.image_utils import load_image

WIDTH, HEIGHT = 19, 11
CHANNELS = {"grey": 1, "rgb": 3, "palette": 1, "grey-alpha": 2, "rgba": 4}
COLOUR_TYPES = {"grey": 0, "rgb": 2, "palette": 3, "grey-alpha": 4, "rgba": 6}
DEPTHS = {"grey": (1, 2, 4, 8, 16), "rgb": (8, 16), "palette": (1, 2, 4, 8), "grey-alpha": (8, 16), "rgba": (8, 16)}
# Left, top, step across and step down of each pass of an interlaced PNG.
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
# Least and greatest area. With patches of 4, photo.jpg keeps its size, shrinks a little and a lot, and grows.
LIMITS = [(64, 100_000), (64, 8000), (64, 200), (30_000, 100_000)]


def picture(random: np.random.Generator, width: int, height: int, mode: str = "RGB") -> Image.Image:
    """Smooth colours with hard edges, which make the bicubic filter overshoot."""
    bands = Image.getmodebands(mode)
    coarse = Image.frombytes(mode, (4, 3), random.bytes(12 * bands))
    image = coarse.resize((width, height), Image.Resampling.BICUBIC)
    for level in (0, 255, 0, 255):
        x, y = int(random.integers(width)), int(random.integers(height))
        image.paste((level,) * bands, (x, y, x + 1 + width // 5, y + 1 + height // 7))
    return image


def exif(orientation: int, endian: str = "<") -> bytes:
    tags = Image.Exif()
    tags.endian = endian
    tags[ExifTags.Base.Orientation] = orientation
    return bytes(tags.tobytes())


def encode(image: Image.Image, kind: str, **options: object) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def random_png(random: np.random.Generator, colour: str, depth: int, interlaced: bool) -> bytes:
    """Pillow writes neither interlaced PNG nor most depths. The gamma and transparency here must change nothing."""
    rows = b""
    for left, top, across, down in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        for _ in range(top, HEIGHT, down):
            row = bytearray(random.bytes((len(range(left, WIDTH, across)) * CHANNELS[colour] * depth + 7) // 8))
            if depth == 16:
                row[::4] = bytes(len(row[::4]))  # half of the values are under 256
            rows += b"\0" + row
    chunks = [chunk(b"IHDR", struct.pack(">IIBBBBB", WIDTH, HEIGHT, depth, COLOUR_TYPES[colour], 0, 0, interlaced))]
    chunks.append(chunk(b"gAMA", struct.pack(">I", 100_000)))
    if colour == "palette":
        chunks += [chunk(b"PLTE", random.bytes(3 * min(2**depth, 200))), chunk(b"tRNS", b"\0\x80")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def pixel_formats(random: np.random.Generator) -> Iterator[tuple[str, bytes]]:
    for colour, depths in DEPTHS.items():
        for depth in depths:
            yield f"{colour}-{depth}.png", random_png(random, colour, depth, interlaced=False)
    for colour, depth in (("grey", 16), ("palette", 2), ("rgba", 8)):
        yield f"{colour}-{depth}-interlaced.png", random_png(random, colour, depth, interlaced=True)

    rgb, rgba, inks = (picture(random, WIDTH, HEIGHT, mode) for mode in ("RGB", "RGBA", "CMYK"))
    for subsampling in ("4:4:4", "4:2:2"):
        yield f"{subsampling.replace(':', '')}.jpg", encode(rgb, "JPEG", subsampling=subsampling, optimize=True)
    yield "progressive.jpg", encode(rgb, "JPEG", progressive=True)
    yield "grey.jpg", encode(rgb.convert("L"), "JPEG", optimize=True)
    cmyk = encode(inks, "JPEG", optimize=True)
    yield "cmyk.jpg", cmyk
    transform = cmyk.index(b"Adobe") + 11
    yield "ycck.jpg", cmyk[:transform] + b"\2" + cmyk[transform + 1 :]

    yield "lossy.webp", encode(rgb, "WEBP")
    yield "lossless.webp", encode(rgb, "WEBP", lossless=True)
    yield "lossy-alpha.webp", encode(rgba, "WEBP")
    yield "lossless-alpha.webp", encode(rgba, "WEBP", lossless=True, exact=True)
    inset = Image.new("RGBA", rgba.size)  # its frame is stored smaller than the canvas
    inset.paste(rgb.crop((0, 0, 9, 5)), (4, 2))
    yield "animated.webp", encode(inset, "WEBP", save_all=True, append_images=[rgba])
    yield "animated.png", encode(inset, "PNG", save_all=True, append_images=[rgba])


def orientations(random: np.random.Generator) -> Iterator[tuple[str, bytes]]:
    image = picture(random, 7, 5)
    for kind, suffix in (("JPEG", "jpg"), ("PNG", "png"), ("WEBP", "webp")):
        for code in range(1, 9):
            yield f"exif-{code}.{suffix}", encode(image, kind, exif=exif(code, "<>"[code % 2]), optimize=True)

    xmp = b'<rdf:Description tiff:Orientation="6"/>'
    yield "xmp.jpg", encode(image, "JPEG", xmp=xmp, optimize=True)
    yield "xmp-and-exif.jpg", encode(image, "JPEG", xmp=xmp, exif=exif(1), optimize=True)
    yield "xmp.webp", encode(image, "WEBP", xmp=b"<tiff:Orientation>8</tiff:Orientation>")
    profile = f"\nexif\n{len(exif(5))}\n{exif(5).hex()}\n".encode()
    png = encode(image, "PNG")
    for name, extra in {
        "exif-after-pixels": chunk(b"eXIf", exif(6)[6:]),
        "exif-as-text": chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(profile)),
        "xmp": chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp),
    }.items():
        yield f"{name}.png", png[:-12] + extra + png[-12:]


def other_formats(random: np.random.Generator) -> Iterator[tuple[str, bytes]]:
    rgb, rgba, inks = (picture(random, WIDTH, 2 * HEIGHT, mode) for mode in ("RGB", "RGBA", "CMYK"))
    modes = {"1": rgb.convert("1"), "grey": rgb.convert("L"), "palette": rgb.quantize(9), "rgb": rgb, "rgba": rgba}
    for name, image in modes.items():
        yield f"{name}.bmp", encode(image, "BMP")
        yield f"{name}.tiff", encode(image, "TIFF", compression="group4" if name == "1" else "tiff_lzw")
    bottom_up = encode(rgb, "BMP")
    yield "top-down.bmp", bottom_up[:22] + struct.pack("<i", -rgb.height) + bottom_up[26:]
    header = struct.pack("<2sI4xIIiiHHI20x3I", b"BM", 0, 66, 40, 6, 5, 1, 16, 3, 0xF800, 0x7E0, 0x1F)
    yield "565.bmp", header + bytes(range(60, 240, 3))
    yield "cmyk.tiff", encode(inks, "TIFF")
    yield "jpeg.tiff", encode(rgb, "TIFF", compression="jpeg")
    yield "pages.tiff", encode(modes["grey"], "TIFF", save_all=True, append_images=[modes["1"]])
    for code in (3, 6):
        tags = {ExifTags.Base.Orientation: code}
        yield f"exif-{code}.tiff", encode(modes["grey"], "TIFF", tiffinfo=tags, compression="packbits")
    yield "interlaced.gif", encode(modes["palette"], "GIF", interlace=True)
    yield "animated.gif", encode(modes["palette"], "GIF", interlace=False, save_all=True, append_images=[modes["1"]])
    clear = encode(modes["palette"], "GIF", transparency=3)
    yield "wide-canvas.gif", clear[:6] + struct.pack("<H", WIDTH + 3) + clear[8:]


def describe(image: Image.Image) -> dict[str, int]:
    return {"width": image.width, "height": image.height, "crc32": zlib.crc32(image.tobytes())}


def describe_patches(image: Image.Image, least: int, most: int) -> dict[str, int]:
    size = {"shortest_edge": least, "longest_edge": most}
    output = Qwen2VLImageProcessor(size=size, patch_size=4, do_rescale=False, do_normalize=False)(image)
    _, rows, columns = output["image_grid_thw"][0].tolist()
    checksum = zlib.crc32(output["pixel_values"].byte().numpy().tobytes())
    return {"min_pixels": least, "max_pixels": most, "rows": rows, "columns": columns, "crc32": checksum}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("tests/fixtures/images"))
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    files = dict([*pixel_formats(random), *orientations(random)])
    files["photo.jpg"] = encode(picture(random, 72, 136), "JPEG", exif=exif(6))
    files.update(other_formats(random))
    for name, content in files.items():
        (out / name).write_bytes(content)
    images = {name: load_image(str(out / name)) for name in files}
    pixels = ",\n".join(f'    "{name}": {json.dumps(describe(image))}' for name, image in images.items())
    patches = ",\n".join(f"    {json.dumps(describe_patches(images['photo.jpg'], *limits))}" for limits in LIMITS)
    (out / "expected.json").write_text(f'{{\n  "pixels": {{\n{pixels}\n  }},\n  "patches": [\n{patches}\n  ]\n}}\n')


if __name__ == "__main__":
    main()
