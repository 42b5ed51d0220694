"""A method that does no work, so that its request rate shows the cost of all that is around it."""

from snapfs import app


class Constant:
    @app.method
    async def answer(self):
        return 42
