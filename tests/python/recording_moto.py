"""moto's server, which also notes each request as IAM would see it: PORT FILE"""

import io
import json
import re
import sys
from pathlib import Path
from urllib.parse import parse_qs

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import run_simple

moto = DomainDispatcherApplication(create_backend_app)


def s3_calls(method, path, query, body):
    bucket, _, key = path.lstrip("/").partition("/")
    if "delete" in query:
        return [("DeleteObject", f"{bucket}/{k}") for k in re.findall("<Key>(.*?)<", body)]
    if not key:
        return [("ListBucketMultipartUploads" if "uploads" in query else "ListBucket", bucket)]
    deletion = "AbortMultipartUpload" if "uploadId" in query else "DeleteObject"
    action = {"GET": "GetObject", "HEAD": "GetObject", "DELETE": deletion}.get(method, "PutObject")
    return [(action, f"{bucket}/{key}")]


def application(request, respond):
    if signer := re.search(r"=(\w+)/\d+/[\w-]+/(\w+)/", request.get("HTTP_AUTHORIZATION", "")):
        who, service = signer.groups()
        body = ""
        if request["REQUEST_METHOD"] == "POST":
            data = request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            request["wsgi.input"], body = io.BytesIO(data), data.decode(errors="replace")
        if service == "s3":
            query = parse_qs(request["QUERY_STRING"], keep_blank_values=True)
            calls = s3_calls(request["REQUEST_METHOD"], request["PATH_INFO"], query, body)
        else:
            named = request.get("HTTP_X_AMZ_TARGET") or request["PATH_INFO"].strip("/")
            action = re.split(r"[./]", named)[-1] or parse_qs(body)["Action"][0]
            calls = [(action, json.loads(body).get("QueueUrl", "") if service == "sqs" else "")]
        service = {"monitoring": "cloudwatch"}.get(service, service)
        with Path(sys.argv[2]).open("a") as file:
            file.writelines(json.dumps([who, f"{service}:{a}", on]) + "\n" for a, on in calls)
    return moto(request, respond)


run_simple("127.0.0.1", int(sys.argv[1]), application, threaded=True)
