import zlib


def coin(response, problem):
    return zlib.crc32(response.encode()) % 2
