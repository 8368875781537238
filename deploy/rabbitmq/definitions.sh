#!/bin/sh
# Prints RabbitMQ definitions for phonoprint's accounts. docs/security.md lists their permissions.
#
#   SERVICE_PASSWORD=... RECOGNIZER_PASSWORD=... ./definitions.sh > definitions.json
#   rabbitmqctl import_definitions "$PWD/definitions.json"
#
# Passwords come from SERVICE_PASSWORD, RECOGNIZER_PASSWORD, APPLICATION_PASSWORD and
# CONTROL_PASSWORD, or from the file that NAME_FILE names. There are no defaults: an account
# with no password is omitted. The output contains salted hashes only. Needs openssl.
# For bridges, BRIDGE_SOURCES and BRIDGE_RESULTS are space-separated exchange names.
set -eu

namespace=${PHONOPRINT_NAMESPACE:-phonoprint}
vhost=${VHOST:-/}
users='' permissions=''

exit_with_error() {
    echo "error: $1" >&2
    exit 2
}

# add_account NAME PASSWORD PASSWORD_FILE CONFIGURE WRITE READ
add_account() {
    password=$2
    if [ -n "$3" ]; then password=$(tr -d '\r\n' <"$3"); fi
    if [ -z "$password$3" ]; then return; fi
    [ "${#password}" -ge 16 ] || exit_with_error "the $1 password needs 16 characters or more"
    # RabbitMQ's format: Base64 of a 4-byte salt, then SHA-256 of the salt and the password.
    salt=$(openssl rand -base64 3)
    hash=$({
        printf %s "$salt"
        printf %s "$salt$password" | openssl dgst -sha256 -binary
    } | openssl base64 -A)
    users="$users${users:+,}
    {\"name\": \"$namespace-$1\", \"password_hash\": \"$hash\", \"tags\": [],
     \"hashing_algorithm\": \"rabbit_password_hashing_sha256\"}"
    permissions="$permissions${permissions:+,}
    {\"user\": \"$namespace-$1\", \"vhost\": \"$vhost\",
     \"configure\": \"$4\", \"write\": \"$5\", \"read\": \"$6\"}"
}

# Prints a regular expression that matches the names $1 within the namespace.
format_pattern() {
    printf '^%s[.](%s)$' "$namespace" "$1"
}

# Prints an alternative of a regular expression for each space-separated exchange name in $1.
format_alternatives() {
    for name in $1; do printf '|^%s$' "$name" | sed 's/[.]/[.]/g'; done
}

case "${BRIDGE_SOURCES:-}${BRIDGE_RESULTS:-}" in
*[!A-Za-z0-9_.:\ -]*) exit_with_error "exchange names allow only letters, digits, _, ., : and -" ;;
esac
case $namespace in
*[!A-Za-z0-9_-]*) exit_with_error "the namespace may contain only letters, digits, _ and -" ;;
esac
case $vhost in
*[!A-Za-z0-9_./-]*) exit_with_error "VHOST may contain only letters, digits, _, ., / and -" ;;
esac
[ -n "${SERVICE_PASSWORD:-}${SERVICE_PASSWORD_FILE:-}" ] || exit_with_error "set SERVICE_PASSWORD"

no_resources='^$'
input_exchanges='input|partitions'
client_queues='client[.].+'
reply_queues='reply[.].+'

add_account service "${SERVICE_PASSWORD:-}" "${SERVICE_PASSWORD_FILE:-}" \
    "$(format_pattern '.+')" \
    "$(format_pattern '.+')$(format_alternatives "${BRIDGE_RESULTS:-}")" \
    "$(format_pattern '.+')$(format_alternatives "${BRIDGE_SOURCES:-}")"
add_account recognizer "${RECOGNIZER_PASSWORD:-}" "${RECOGNIZER_PASSWORD_FILE:-}" \
    "$no_resources" "$(format_pattern "$input_exchanges")" "$no_resources"
add_account application "${APPLICATION_PASSWORD:-}" "${APPLICATION_PASSWORD_FILE:-}" \
    "$(format_pattern "$client_queues")" "$(format_pattern "$input_exchanges|$client_queues")" \
    "$(format_pattern "results|decisions|confidences|alerts|$client_queues")"
add_account control "${CONTROL_PASSWORD:-}" "${CONTROL_PASSWORD_FILE:-}" \
    "$(format_pattern "$reply_queues")" "$(format_pattern "control|$reply_queues")" \
    "$(format_pattern "replies|$reply_queues")"

printf '{\n  "vhosts": [{"name": "%s"}],\n  "users": [%s\n  ],\n  "permissions": [%s\n  ]\n}\n' \
    "$vhost" "$users" "$permissions"
