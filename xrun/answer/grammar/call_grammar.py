"""The grammar of an answer that has to call a tool, or whose calls have to fit their schemas."""

import json
import warnings
from collections.abc import Sequence

from xrun.answer.grammar.bounded import Bounded, root
from xrun.answer.grammar.call_rules import CallOptions, ControlTokens, Written, write_grammar
from xrun.answer.tool_parsers.base import ToolParser
from xrun.answer.tools import Tool
from xrun.answer.vocabulary import Vocabulary
from xrun.errors import XrunWarning
from xrun.io.sandbox import Quota


class CallGrammar:
    """`required` holds all tools to their schemas, and otherwise only strict ones are held.

    The answer is calls alone if they are required, or without `text`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        form: ToolParser,
        tools: Sequence[Tool],
        *,
        required: bool,
        several: bool,
        text: bool = True,
    ) -> None:
        options = CallOptions(form, required, several, text and not required)
        functions = json.dumps([tool["function"] for tool in tools])
        self._written = _write(vocabulary.controls, options, functions)
        self.held = self._written.held
        for problem in self._written.problems:
            warnings.warn(problem, XrunWarning, stacklevel=1)

    def __call__(self, after_reasoning: bool) -> str:
        return self._written.after_reasoning if after_reasoning else self._written.direct


@Bounded
def _write(quota: Quota, controls: ControlTokens, options: CallOptions, functions: str) -> Written:
    return root().fork().call(quota, write_grammar, controls, options, functions)
