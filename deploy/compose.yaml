# One host: the line and the console, on SQLite and a private Redis, in one volume.
# Settings come from pehchan.toml beside this file: start from pehchan.example.toml.
name: pehchan

x-pehchan: &pehchan
  build: { context: .., dockerfile: deploy/Dockerfile }
  # A bridge would hide each caller's address, on which trust rests, and proxy every RTP port.
  network_mode: host
  volumes:
    - data:/var/lib/pehchan
    - type: bind
      source: ./pehchan.toml
      target: /etc/pehchan/pehchan.toml
      read_only: true
      bind: { create_host_path: false }
  working_dir: /etc/pehchan
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # A core dump would hold the key and callers' voices.
  ulimits: { core: 0 }
  init: true
  restart: unless-stopped

services:
  line:
    <<: *pehchan
    command: [serve]
    environment: { PEHCHAN_MONITOR: "127.0.0.1:9060" }
    stop_grace_period: 200s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9060/readyz')"]
      interval: 10s
  console:
    <<: *pehchan
    command: [console]

volumes:
  data:
