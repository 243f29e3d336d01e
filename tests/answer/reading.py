from xrun.answer.answer import Answer, Prepared
from xrun.engine.request import Request


def answer_for(tokenizer, **how):
    """An answer to a prompt of three tokens. It gains `events`."""
    events = []
    prepared = Prepared(request=Request(prompt=(1, 2, 3)), tokenizer=tokenizer, **how)
    answer = Answer(prepared, events.append)
    answer.events = events
    return answer
