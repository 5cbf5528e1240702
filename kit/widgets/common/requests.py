"""The kernel's side of static/requests.js."""

from typing import Any

import anywidget

from kit.widgets.common.parts import error_text


class Answering(anywidget.AnyWidget):
    """Replies to every request of its script, which would otherwise wait for ever."""

    def __init__(self) -> None:
        super().__init__()
        self.on_msg(self._answer)

    def _reply_to(self, request: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _answer(self, _widget: Any, request: dict[str, Any], _buffers: Any) -> None:
        try:
            reply = {"data": self._reply_to(request)}
        except (Exception, KeyboardInterrupt) as error:
            reply = {"error": error_text(error)}
        self.send({"id": request["id"]} | reply)
