"""Item references and previous_response_id give the prompt that the whole history gives."""

import json

import pytest

from tests.release.scripted import ANSWER, REASONING
from tests.serve.protocols import FUNCTION, RESPONSES, prompts, turns
from tests.serve.served import user, wait_for
from xrun.errors import UsageError
from xrun.protocols import response_store as store
from xrun.protocols.reading import Fields
from xrun.serve import bodies

SAID = f"<think>{REASONING}</think>{ANSWER}"


def ask(served, **body):
    found = served.http.post(RESPONSES, json=body)
    assert found.status_code == 200, found.text
    return found.json()


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


def test_references_and_a_chain_of_responses_recall_the_history(agent):
    first = ask(agent, input="One", instructions="Be")
    with agent.openai.responses.stream(
        model="any", input="Two", previous_response_id=first["id"]
    ) as stream:
        second = stream.get_final_response().to_dict(warnings=False)
    assert (second["store"], second["previous_response_id"]) == (True, first["id"])
    untyped = [{"id": item["id"]} for item in second["output"]]
    history = [*user("One"), *references(first), *user("Two"), *untyped, *user("Three")]
    with prompts(agent) as read:
        ask(agent, input="Three", previous_response_id=second["id"])
        referring = ask(agent, input=history)
        ask(agent, input="Four", previous_response_id=referring["id"])
    # Instructions hold for one response.
    answer = ("assistant", SAID)
    earlier = ("user", "One"), answer, ("user", "Two"), answer, ("user", "Three")
    assert read == [turns(*earlier), turns(*earlier), turns(*earlier, answer, ("user", "Four"))]


def test_a_result_answers_a_stored_call(agent):
    first = ask(agent, input="Hi", tools=[FUNCTION])
    call = first["output"][-1]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"}
    with prompts(agent) as read:
        ask(agent, input=[result], previous_response_id=first["id"], tools=[FUNCTION])
        ask(agent, input=[*user("Hi"), call, result], tools=[FUNCTION])
    assert read[0] == read[1]


def test_nothing_is_kept_with_store_false(agent):
    first = ask(agent, input="Hi", store=False)
    assert first["store"] is False
    for body, code in (
        ({"input": "More", "previous_response_id": first["id"]}, "previous_response_not_found"),
        ({"input": references(first)}, "item_not_found"),
    ):
        found = agent.http.post(RESPONSES, json=body | {"stream": True})
        assert (found.status_code, found.json()["error"]["code"]) == (400, code)
        assert "Send the whole history" in found.json()["error"]["message"]


def test_the_part_of_an_answer_that_a_client_stopped_can_be_referred_to(agent):
    body = {"input": "Hi", "stream": True, "reasoning": {"effort": "none"}}
    with agent.stepping() as gate, agent.saying("Red and green"):
        with agent.http.stream("POST", RESPONSES, json=body) as stream:
            gate.release(3)
            lines = (x for x in stream.iter_lines() if x.startswith("data:") and '"delta"' in x)
            delta = json.loads(next(lines)[6:])
        wait_for(lambda: not agent.service.open_answers)
        gate.release(1000)
    with prompts(agent) as read:
        ask(agent, input=[*user("Hi"), {"id": delta["item_id"]}, *user("More")])
    assert f"<|im_start|>assistant\n{delta['delta']}" in read[0]


def history(responses, body):
    return store.StoredHistory(responses, Fields(body))


def keep(kept, name, size=0, **body):
    item = {"id": f"msg_{name}", "role": "assistant", "content": name}
    turn = history(kept, {"input": "x" * size, **body})
    turn.items()
    turn.save({"id": f"resp_{name}", "output": [item]})


def recalls(kept, name):
    try:
        return bool(history(kept, {"previous_response_id": f"resp_{name}"}).items())
    except UsageError as error:
        if error.code != "previous_response_not_found":
            raise
        return False


@pytest.mark.parametrize(("bound", "most"), [("MOST_BYTES", 3500), ("MOST_ENTRIES", 5)])
def test_the_least_recently_used_goes_first(monkeypatch, bound, most):
    monkeypatch.setattr(store, bound, most)
    kept = store.ResponseStore()
    for name in "abcd":
        keep(kept, name, 1000)
        assert recalls(kept, "a")
    assert [recalls(kept, name) for name in "abd"] == [True, False, True]


def test_a_chain_that_lost_its_start_is_an_error_and_not_a_shorter_history(monkeypatch):
    monkeypatch.setattr(store, "MOST_ENTRIES", 2)
    keep(kept := store.ResponseStore(), "a")
    keep(kept, "b", previous_response_id="resp_a")
    assert kept.get("resp_b")
    assert not recalls(kept, "b")


def test_references_cannot_multiply_a_text_without_bound(monkeypatch):
    monkeypatch.setattr(store, "MOST_RECALLED_BYTES", 1000)
    keep(kept := store.ResponseStore(), "a")
    assert len(history(kept, {"input": [{"id": "msg_a"}] * 10}).items()) == 10
    with pytest.raises(UsageError, match="limit"):
        history(kept, {"input": [{"id": "msg_a"}] * 100})


def test_a_recalled_history_is_held_to_the_limit_of_a_body(agent, monkeypatch):
    first = ask(agent, input=[{"role": "user", "content": "Hi", "extra": [0] * 40_000}])
    body = {"input": "More", "previous_response_id": first["id"]}
    ask(agent, **body)
    monkeypatch.setattr(bodies, "MOST_VALUES", 30_000)
    found = agent.http.post(RESPONSES, json=body)
    assert (found.status_code, found.json()["error"]["code"]) == (400, "limit_exceeded")
