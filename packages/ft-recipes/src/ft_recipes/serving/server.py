"""Running the API and the engines together."""

import threading
from collections.abc import Mapping

import uvicorn

from ft_recipes.errors import RunError
from ft_recipes.results import Result
from ft_recipes.serving.access import Listener
from ft_recipes.serving.api import Api
from ft_recipes.serving.models import load_models
from ft_recipes.serving.worker import Worker

_SECONDS_TO_CLOSE = 2


class Server:
    """Loads the results, which clients ask for by their keys. Raises InputError and ModelError."""

    def __init__(
        self,
        results: Mapping[str, Result],
        listener: Listener,
        *,
        device: str = "auto",
        dtype: str = "auto",
        compute_dtype: str = "auto",
    ) -> None:
        self.models, self._listener = load_models(results, device, dtype, compute_dtype), listener
        self._worker = Worker([each.engine for each in self.models.values()])
        config = uvicorn.Config(
            Api(self.models, self._worker, listener),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=_SECONDS_TO_CLOSE,
        )
        self._http, self._has_failed = uvicorn.Server(config), False

    def run(self) -> None:
        """Until `stop` or KeyboardInterrupt, after which open requests get an error.

        The engines step in the calling thread, which has torch's threads and device from loading.
        """
        thread = threading.Thread(target=self._serve_http, name="http", daemon=True)
        thread.start()
        try:
            self._worker.run()
            if self._has_failed:
                raise RunError("The HTTP server has failed.")
        finally:
            self._http.should_exit = True
            thread.join()

    def stop(self) -> None:
        """From any thread."""
        self._worker.stop()

    def _serve_http(self) -> None:
        try:
            self._http.run([self._listener.socket])
        except BaseException:
            self._has_failed = True
            self._worker.stop()
            raise
