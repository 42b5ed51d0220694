import actions

from snapfs import app


class Model:
    @app.method
    def who(self):
        return actions.who()

    @app.method
    def wait(self, name: str):
        return actions.wait(name)

    @app.method
    def leave(self, status: int):
        actions.leave(status)
