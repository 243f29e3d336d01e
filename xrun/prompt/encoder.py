"""Turns a prompt and its settings into a request, once. It never touches the engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from xrun.answer.answer import Prepared
from xrun.answer.calls import CallReader
from xrun.answer.completion import Message
from xrun.answer.constraint import SchemaConstraint
from xrun.answer.reasoning import Tags, find_tags, may_reason
from xrun.answer.tools import choose_form
from xrun.answer.vocabulary import Vocabulary
from xrun.checkpoint import Checkpoint
from xrun.engine.request import Request
from xrun.errors import UsageError
from xrun.images.parts import attach
from xrun.images.source import ImageFile
from xrun.plan import Plan
from xrun.prompt.images import ImagePrompts, too_long
from xrun.prompt.messages import Prompt, to_messages
from xrun.prompt.tokenizer import Tokenizer
from xrun.settings import Settings


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    unexpanded: list[int]  # with one token for each image
    messages: list[Message] | None  # as the template reads them; None for a raw prompt
    files: list[ImageFile]
    starts: list[int]  # of each page's tokens


class PromptEncoder:
    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        self._generation_config = checkpoint.generation_config
        self.tokenizer = Tokenizer(checkpoint.folder, checkpoint.name, plan.image_token_id)
        self.stop_ids = self.tokenizer.stop_ids(checkpoint.config, checkpoint.generation_config)
        self.images = ImagePrompts(checkpoint, plan)
        self._vocabulary = Vocabulary(self.tokenizer, plan.vocab_size, self.stop_ids)

    def prepare(self, prompt: Prompt, settings: Settings, plan: Plan) -> Prepared:
        """`plan` is the present one, whose context shrinks when it gains a vision tower."""
        calls = self._call_reader(settings)
        encoded = self.encode(prompt, settings, plan.max_model_len)
        tokens = encoded.tokens
        # The engine refuses this too, but only once the weights are downloaded and loaded.
        if len(tokens) >= plan.max_model_len:
            raise too_long(plan, len(tokens), len(encoded.starts))
        boundary = self._boundary(encoded, settings)
        # A raw prompt has no turns, and its continuation is given as it comes.
        tags = None if boundary is None else find_tags(self.tokenizer, tokens, boundary)
        constraint = self._constraint(settings, tags, tokens[boundary:])
        return Prepared(
            request=Request(
                prompt=tuple(tokens),
                images=self.images.images(encoded.files, encoded.starts),
                boundary=boundary,
                sampling=settings.sampling(self._generation_config),
                max_tokens=settings.token_limit,
                stop_ids=frozenset() if settings.ignore_eos else self.stop_ids,
                constraint=constraint,
                logprobs=settings.logprobs,
            ),
            tokenizer=self.tokenizer,
            stops=settings.stop_strings,
            tags=tags,
            calls=calls,
            constraint=constraint,
            vocabulary=None if settings.logprobs is None else self._vocabulary.ready(),
            draft_method=plan.speculation.method if plan.speculation else None,
            drafts=plan.drafts,
        )

    def encode(self, prompt: Prompt, settings: Settings, context: int | None = None) -> Encoded:
        """A prompt far beyond a `context` is refused, without being read to its end."""
        messages, fetch = None, settings.fetch_images
        if not settings.raw:
            messages = attach(to_messages(prompt, settings.system), settings.images or ())
            messages, files = self.images.extract(messages, fetch)
            tokens = self.tokenizer.encode_chat(messages, settings.template_variables, context)
        elif isinstance(prompt, str):
            files = [self.images.read(source, fetch) for source in settings.images or ()]
            tokens = self.tokenizer.encode(prompt, context)
        else:
            raise UsageError("A raw prompt is a string. Messages need the chat template.")
        expanded, starts = self.images.expand(tokens, files, settings.raw)
        return Encoded(expanded, tokens, messages, files, starts)

    def _boundary(self, encoded: Encoded, settings: Settings) -> int | None:
        """How many tokens stand before the assistant's turn."""
        if encoded.messages is None:
            return None
        short, variables = encoded.unexpanded, settings.template_variables
        boundary = self.tokenizer.boundary(short, encoded.messages, variables)
        return self.images.expanded_length(short[:boundary], encoded.files)

    def _constraint(
        self, settings: Settings, tags: Tags | None, turn: Sequence[int]
    ) -> SchemaConstraint | None:
        if settings.schema is None:
            return None
        reasons = tags and may_reason(self.tokenizer, tags, turn)
        return SchemaConstraint(self._vocabulary, settings.schema, tags if reasons else None)

    def _call_reader(self, settings: Settings) -> CallReader | None:
        if not (tools := settings.offered_tools):
            return None
        form = choose_form(self.tokenizer.template, settings.tool_call_parser, self.tokenizer.name)
        return CallReader(form, tools)
