"""What mongodump and mongoexport write, as a source of raw BSON.

`index` goes through a dump once and cuts it between documents. `reader` then reads any range of it.
"""
