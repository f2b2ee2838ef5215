def summarize(result):
    return str(result.to_dict() | {"history": None})
