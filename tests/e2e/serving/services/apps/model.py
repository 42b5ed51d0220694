import os

import actions

from snapfs import app


class Model:
    @app.after_restore
    def connect(self):
        print("this is version", actions.VERSION)
        if os.path.exists("database-is-down"):
            raise ConnectionError("the database is down")

    @app.method
    def who(self):
        return actions.who()

    @app.method
    def wait(self, name: str):
        return actions.wait(name)

    @app.method
    def leave(self, status: int):
        actions.leave(status)
