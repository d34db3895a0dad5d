# From the repository's root: docker build -f deploy/Dockerfile -t pehchan .
FROM python:3.14-slim-trixie

RUN apt-get update \
 && apt-get install -y --no-install-recommends kamailio kamailio-tls-modules redis-server \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --system --create-home --home-dir /var/lib/pehchan pehchan

WORKDIR /opt/pehchan
COPY requirements.txt ./
RUN pip install --no-cache-dir --require-hashes -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY agent agent
COPY prompts prompts
RUN pip install --no-cache-dir --no-deps --no-build-isolation . \
 && pehchan setup

USER pehchan
WORKDIR /var/lib/pehchan
ENV PEHCHAN_DATA_DIR=/var/lib/pehchan
VOLUME /var/lib/pehchan
ENTRYPOINT ["pehchan"]
CMD ["serve"]
