# A Tokenbus worker with every extra. It holds a small project; mount your own project at /project.
FROM python:3.12-slim

COPY . /source
RUN pip install --no-cache-dir "/source[all]" \
    && useradd --create-home tokenbus \
    && cp -r /source/examples/compose /project \
    && mkdir /data \
    && chown -R tokenbus /project /data \
    && rm -rf /source

USER tokenbus
WORKDIR /project
ENTRYPOINT ["tokenbus"]
CMD ["work"]
