#!/bin/bash
# Asks a provider to route an elastic address to this host. The agent calls it as:
#
#   vip-hook.sh ADDRESS NODE_NAME NODE_ADDRESS
#
# Change the request to your provider's. /etc/vip-hook.curlrc, with mode 0600, keeps the credential
# out of the process list:  header = "Authorization: Bearer ..."
set -euo pipefail
address=$1 node_address=$3
api=$(</etc/vip-hook.url)

# It must also succeed if the address is already routed here.
curl --config /etc/vip-hook.curlrc --silent --show-error --fail --max-time 8 --retry 2 \
  --request PUT "$api/elastic-ips/$address/target/$node_address"
