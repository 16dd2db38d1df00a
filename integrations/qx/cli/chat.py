"""`qx chat`: a conversation. The answers go to standard output, and all else to standard error."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qx.cli.arguments import positive_integer
from qx.cli.generating import Generator, add_generating_arguments
from qx.cli.prompt import Message, read_image
from qx.cli.terminal import console, one_line

if TYPE_CHECKING:
    from qx.cli.conversation import Speed

HELP = """\
/image FILE    add a picture to your next message
/system TEXT   set the system message, or with no text remove it
/clear         forget the conversation
/exit          leave, as Ctrl-D does
Ctrl-C stops a reply. End a line with \\ to go on in the next."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Type /help in the chat for its commands. Piped input is read as one message a line."
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--max-new-tokens", metavar="N", type=positive_integer, help="of a reply (default: no limit)")
    add_generating_arguments(parser, default_temperature="the model's")


def run(args: argparse.Namespace) -> None:
    chat = Chat(args)
    is_typed = sys.stdin.isatty()
    for line in _typed_lines() if is_typed else _piped_lines():
        if line.strip() == "/exit":
            break
        try:
            chat.take(line)
        except ValueError as error:
            if not is_typed:  # a script must not go on as if the message had been answered
                raise
            print(f"qx: error: {one_line(error)}", file=sys.stderr)


class Chat:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.images = [read_image(path) for path in args.image or ()]  # for the next message
        generator = self._prepare(with_images=bool(self.images))
        generator.load_model()

        from qx.cli.conversation import Conversation

        self.conversation = Conversation(generator, args.system)

    def take(self, line: str) -> None:
        """Any line that is none of the commands is a message, also if it starts with a slash."""
        word, _, rest = line.strip().partition(" ")
        if word == "/help":
            print(HELP, file=sys.stderr)
        elif word == "/clear":
            self.conversation.clear()
            self.images = []
        elif word == "/system":
            self.conversation.system = rest.strip() or None
        elif word == "/image":
            self._add_image(rest.strip().strip("'\""))  # a terminal quotes a file that is dropped on it
        elif word:
            self._answer(line)

    def _prepare(self, with_images: bool) -> Generator:
        generator = Generator(self.args, with_images)
        if not generator.load_encoder().has_template:
            raise ValueError(f"{self.args.model} has no chat template. `qx generate` continues a text with it")
        return generator

    def _add_image(self, name: str) -> None:
        if not name:
            raise ValueError("/image needs the name of a file")
        image = read_image(Path(name).expanduser())
        if not self.conversation.generator.with_images:  # until now, the vision tower has not been needed
            generator = self._prepare(with_images=True)
            generator.load_model()
            self.conversation.generator = generator
            self.conversation.drop_cache()
        self.images.append(image)

    def _answer(self, text: str) -> None:
        message = Message("user", text, self.images)
        self.images = []
        try:
            with _catching_ctrl_c() as is_stopped:
                speed = self.conversation.reply(message, is_stopped)
        except KeyboardInterrupt:
            print("\nqx: stopped, and the message is dropped", file=sys.stderr)
        else:
            console(stderr=True).out(_describe(speed), style="dim")


@contextmanager
def _catching_ctrl_c() -> Iterator[Callable[[], bool]]:
    """Yields whether it has been pressed, so that a reply ends between two tokens. A second press raises as usual."""
    presses = []

    def note(*_: Any) -> None:
        presses.append(True)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    usual = signal.signal(signal.SIGINT, note)
    try:
        yield lambda: bool(presses)
    finally:
        signal.signal(signal.SIGINT, usual)


def _describe(speed: Speed) -> str:
    rate = f", {speed.tokens_a_second:.1f} a second" if speed.tokens_a_second else ""
    prompt = f"{speed.prompt_tokens} of prompt ({speed.cached_tokens} cached) in {speed.seconds_to_first:.1f} s"
    return f"qx: {speed.new_tokens} tokens{rate}; {prompt}"


def _typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    print("Type /help for the commands, and Ctrl-D to leave.", file=sys.stderr)
    session: PromptSession[str] = PromptSession(output=create_output(sys.stderr))
    while True:
        try:
            text = session.prompt("> ")
            while text.endswith("\\"):
                text = text[:-1] + "\n" + session.prompt("  ")
        except KeyboardInterrupt:  # it clears the line
            continue
        except EOFError:
            return
        yield text


def _piped_lines() -> Iterator[str]:
    text = ""
    for line in sys.stdin:
        text += line.removeprefix("\ufeff").rstrip("\r\n")
        if text.endswith("\\"):
            text = text[:-1] + "\n"
        else:
            yield text
            text = ""
    yield text
