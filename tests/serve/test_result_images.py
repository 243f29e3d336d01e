"""A server gives the model a note for an image in a tool's result that it does not take."""

import pytest

from tests.serve.protocols import prompts
from tests.support.pictures import data_url, image_part, noise
from xrun.errors import UsageError, XrunWarning
from xrun.serve.limits import MOST_IMAGES, ImageSources

PICTURE = image_part(data_url(noise(8, 8)))
RESULT = {"role": "tool", "content": [PICTURE]}
ASKED = {"role": "user", "content": [PICTURE]}


def test_the_oldest_results_make_room_for_the_latest():
    with pytest.warns(XrunWarning, match=f"limit of {MOST_IMAGES} images"):
        read = ImageSources(False, None).read_in([ASKED, *[RESULT] * (MOST_IMAGES + 1)])
    assert [at for at, each in enumerate(read) if "text" in each["content"][0]] == [1, 2]
    with pytest.raises(UsageError, match=f"limit of {MOST_IMAGES} images"):
        ImageSources(False, None).read_in([ASKED] * (MOST_IMAGES + 1))


@pytest.mark.filterwarnings("ignore::xrun.errors.XrunWarning")
def test_a_server_without_its_tower_answers_after_a_result(serve, scripted):
    served = serve(scripted)

    def ask(*messages):
        body = {"messages": messages, "max_tokens": 1}
        return served.http.post("/v1/chat/completions", json=body).status_code

    with prompts(served) as read:
        assert ask({"role": "user", "content": "Hi"}, RESULT) == 200
    assert "left the vision tower on disk" in read[0]
    assert ask(ASKED) == 400
