"""Reading an image from bytes, a file or a server of the test's own."""

import base64
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.image_utils import load_image

import seeing
from pagedllm import InvalidRequestError
from pagedllm.text.images import sources
from pagedllm.text.images.pictures import picture, pin
from pagedllm.text.images.settings import ImageSettings
from seeing import saved

PHOTO = seeing.picture(1)
PNG = saved(PHOTO)


def read(source, **settings):
    return np.array(picture("it", source, ImageSettings(**settings)))


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


FILES = {
    "rotated.jpg": saved(PHOTO, "JPEG", exif=turned()),
    "progressive.jpg": saved(PHOTO, "JPEG", progressive=True),
    "cmyk.jpg": saved(PHOTO.convert("CMYK"), "JPEG"),
    "two_views.jpg": saved(PHOTO, "MPO", save_all=True, append_images=[seeing.picture(2)]),
    "alpha.png": saved(Image.merge("RGBA", (*PHOTO.split(), PHOTO.convert("L")))),
    "palette.png": saved(PHOTO.convert("P"), transparency=0),
    "grey.png": saved(PHOTO.convert("LA")),
    "deep.png": saved(Image.fromarray(np.array(PHOTO)[..., 0].astype(np.uint16) * 2)),
    "animated.gif": saved(PHOTO, "GIF", save_all=True, append_images=[seeing.picture(2)]),
    "rotated.webp": saved(PHOTO, "WEBP", exif=turned()),
    "scan.tif": saved(PHOTO.convert("1"), "TIFF"),
    "rotated.tif": saved(PHOTO, "TIFF", exif=turned()),
    "misnamed 100%.png": saved(PHOTO, "BMP"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_what_load_image_gives(name, tmp_path):
    (path := tmp_path / name).write_bytes(content := FILES[name])
    wrapped = f"DATA:image/png;base64,{base64.encodebytes(content).decode()}"
    expected = np.array(load_image(seeing.data_url(content)))
    for source in (content, seeing.data_url(content), wrapped, path, str(path), path.as_uri()):
        assert np.array_equal(read(source, allowed_local_media_path=tmp_path), expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "is not an image"),
        (b"<html>Not found</html>", "is not an image"),
        (saved(PHOTO, "EPS"), "is not an image"),
        (PNG[:-200], "damaged or cut short"),
        (FILES["progressive.jpg"][:-200], "damaged or cut short"),
        (Image.open(BytesIO(PNG[:-200])), "damaged or cut short"),
        ("data:image/png;base64,abcde", "cannot be read"),
        (b"P4 9000 9000 ", "9,000 by 9,000 pixels, but may have 80,000,000"),
        (b"P4 90000 90000 ", "too many pixels"),
        (Image.new("RGB", (1, 201)), "at most 200 times"),
        (np.zeros((0, 0, 3)), "0 by 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_whole_image_is_refused(source, message):
    with pytest.raises(InvalidRequestError, match=message):
        read(source)


def test_only_files_in_the_allowed_folder_are_opened(tmp_path, monkeypatch):
    folder, beside = tmp_path / "images", tmp_path / "images-private"
    for each in (folder, beside):
        each.mkdir()
        (each / "a.png").write_bytes(PNG)
    (folder / "out.png").symlink_to(beside / "a.png")
    (folder / "door").symlink_to(beside)
    (folder / "in.png").symlink_to(folder / "a.png")
    (folder / "loop").symlink_to(folder / "loop")
    os.mkfifo(folder / "pipe")
    monkeypatch.chdir(folder)
    assert np.array_equal(read("in.png", allowed_local_media_path="."), PHOTO)
    for source in ("a.png", folder / "a.png", (folder / "a.png").as_uri()):
        with pytest.raises(InvalidRequestError, match="no files may be opened"):
            read(source)
    ways_out = ("../images-private/a.png", "../absent.png", "out.png", "door/a.png", "loop/../out.png")
    for source in (*ways_out, f"{folder.as_uri()}/%2e%2e/images-private/a.png"):
        with pytest.raises(InvalidRequestError, match="leads to no file"):
            read(source, allowed_local_media_path=folder)
    for source in ("absent.png", "pipe", "loop", ".", "a\0.png", "a" * 5000):
        with pytest.raises(InvalidRequestError, match="leads to no file"):
            read(source, allowed_local_media_path=folder)
    monkeypatch.setattr(sources, "MOST_BYTES", 100)
    for source in ("a.png", PNG, seeing.data_url(PNG)):
        with pytest.raises(InvalidRequestError, match="larger than"):
            read(source, allowed_local_media_path=folder)


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Its URL, and the paths that it was asked for."""
    monkeypatch.setenv("no_proxy", "*")
    asked, stop = [], threading.Event()
    (tmp_path / "a.png").write_bytes(PNG)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            moves = {"/moved": "/a.png", "/loop": "/loop", "/file": (tmp_path / "a.png").as_uri()}
            moves["/away"] = f"http://localhost:{self.server.server_port}/a.png"
            self.send_response(302 if self.path in moves else 404 if self.path == "/absent" else 200)
            self.send_header("Location", moves.get(self.path, ""))
            with suppress(OSError):
                while self.path == "/slow-header" and not stop.wait(0.01):
                    self.flush_headers()
                    self.wfile.write(b"x")
                self.end_headers()
                while self.path in ("/slow", "/endless") and not stop.wait(0.01):
                    self.wfile.write(bytes(1 if self.path == "/slow" else 10_000))
                self.wfile.write(PNG)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{httpd.server_port}", asked
        stop.set()
        httpd.shutdown()


def test_only_allowed_hosts_are_asked(server):
    url, asked = server
    for source, domains in ((url, None), (url, ["localhost"]), (url.replace("//", "//localhost@"), ["localhost"])):
        with pytest.raises(InvalidRequestError, match=r"allowed_media_domains|user's name") as refusal:
            read(f"{source}/a.png?key=secret", allowed_media_domains=domains)
        assert "secret" not in str(refusal.value)
    with pytest.raises(InvalidRequestError, match="one host and port"):
        read(url.replace("127.0.0.1", "127.0.0.1:1"), allowed_media_domains=["127.0.0.1"])
    assert not asked
    for path, message in (("/away", "after a redirect, is on the host 'localhost'"), ("/file", "must be an http")):
        with pytest.raises(InvalidRequestError, match=message):
            read(url + path, allowed_media_domains=["127.0.0.1"])
    assert asked == ["/away", "/file"]
    for path in ("/a.png", "/moved", "/é b.png"):
        assert np.array_equal(read(url + path, allowed_media_domains=["127.0.0.1"]), PHOTO)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/absent", "status 404"),
        ("/loop", "redirected more than 5"),
        ("/endless", "larger than"),
        ("/slow", "did not arrive"),
        ("/slow-header", "did not arrive"),
    ],
)
def test_a_download_has_limits(server, monkeypatch, path, message):
    monkeypatch.setattr(sources, "MOST_BYTES", 20_000)
    if "slow" in path:
        monkeypatch.setattr(sources, "MOST_SECONDS", 0.1)
    with pytest.raises(InvalidRequestError, match=message):
        read(server[0] + path, allowed_media_domains=["127.0.0.1"])


@pytest.mark.parametrize(
    "settings",
    [
        {"allowed_local_media_path": __file__},
        {"allowed_media_domains": "example.com"},
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_media_domains": ["*"]},
        {"limit_mm_per_prompt": 2},
        {"limit_mm_per_prompt": {"images": 2}},
        {"mm_processor_kwargs": {"images": "a.png"}},
        {"mm_processor_kwargs": {"truncation": True}},
    ],
)
def test_a_wrong_setting_is_named(settings):
    with pytest.raises(InvalidRequestError, match=next(iter(settings))):
        ImageSettings(**settings)


def test_any_tensor_is_pinned_by_its_values():
    tensors = [torch.full((3, 4, 4), value, dtype=torch.bfloat16, requires_grad=True) for value in (0.5, 0.5, 1.0)]
    first, same, other = (pin("it", tensor, ImageSettings()).digest for tensor in tensors)
    assert first == same != other
