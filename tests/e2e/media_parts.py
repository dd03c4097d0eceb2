"""Content parts for PDFs and videos."""

import base64


def data_url(data, kind):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def pdf_part(data):
    file = {"filename": "report.pdf", "file_data": data_url(data, "application/pdf")}
    return {"type": "file", "file": file}


def video_part(data):
    return {"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}}
