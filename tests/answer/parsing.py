from xrun.answer.answer import Answer, Prepared
from xrun.answer.calls import ToolCallExtractor
from xrun.answer.events import Text, ToolCall
from xrun.engine.request import Request


def answer_for(tokenizer, **how):
    """An answer to a prompt of three tokens. Its `events` attribute collects the events."""
    events = []
    prepared = Prepared(request=Request(prompt=(1, 2, 3)), tokenizer=tokenizer, **how)
    answer = Answer(prepared, events.append)
    answer.events = events
    return answer


def extract(tools, pieces, finished=None):
    """The text and the calls in these pieces of an answer. `finished=None` leaves it open."""
    events = []
    extractor = ToolCallExtractor(tools, events.append)
    for piece in pieces:
        extractor.push(Text(piece))
    if finished is not None:
        extractor.flush(finished, at_stop_token=finished)
    text = "".join(event.text for event in events if isinstance(event, Text))
    return text, [event.call for event in events if isinstance(event, ToolCall)]
