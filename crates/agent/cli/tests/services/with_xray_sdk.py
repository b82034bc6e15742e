"""A stock service under aws-xray-sdk, without the plugins that ask for instance metadata."""

import importlib
import time
from typing import Any

import confined

flask = importlib.import_module("flask")
recorder = importlib.import_module("aws_xray_sdk.core").xray_recorder
recorder.configure(service="stock")
app = flask.Flask("stock")
importlib.import_module("aws_xray_sdk.ext.flask.middleware").XRayMiddleware(app, recorder)


def stock() -> Any:
    recorder.put_annotation("warehouse", "north")
    try:
        with recorder.in_subsegment("count the shelf"):
            raise LookupError("no such shelf")
    except LookupError:
        return "none", 404


app.add_url_rule("/stock", view_func=stock)
confined.serve(app)
# The name of a rule comes back only once the rules have been fetched through the agent.
while recorder.sampler.should_trace({"service": "stock"}) != "Default":
    time.sleep(0.1)
confined.run_until_stopped()
