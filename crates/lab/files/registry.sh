# Sets up a registry at $1. Its CA and its password are left in /root.
mkdir -p /srv/registry && cd /srv/registry
certificate() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "$@" 2>/dev/null; }
certificate -subj /CN=registry-ca -keyout ca.key -out /root/registry-ca.crt
certificate -subj /CN=registry -keyout tls.key -out tls.crt -CA /root/registry-ca.crt -CAkey ca.key \
  -addext basicConstraints=CA:FALSE -addext "subjectAltName=IP:${1%:*}"

# It has to stay text in TOML.
printf '%s\n' 'se"cr\et #1' >/root/registry-password
perl -nle 'print "lab:", crypt($_, q($2b$04$abcdefghijklmnopqrstuu))' /root/registry-password >htpasswd

cat >config.yaml <<END
version: 0.1
log: {level: warn}
storage: {filesystem: {rootdirectory: /srv/registry/data}}
auth: {htpasswd: {realm: lab, path: /srv/registry/htpasswd}}
http: {addr: "$1", tls: {certificate: /srv/registry/tls.crt, key: /srv/registry/tls.key}}
END
