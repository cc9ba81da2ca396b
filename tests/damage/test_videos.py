"""Video files."""

import pytest
from damage import mutations
from inference import videos

from segdepth.inference.video import read_frames


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_video(withstands, tmp_path, name):
    file = videos.write(tmp_path / name, videos.frames(4), codec="libx264", rotation=90)
    withstands(lambda: list(read_frames(file)), file, mutations.of_bytes(file.read_bytes(), 100))
