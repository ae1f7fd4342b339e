# Functions that print a transcript: sections that each start with a record separator, a kind and a name.

section() { printf '\036%s %s\n' "$1" "$2"; }

# Reads a certificate in PEM.
describe_certificate() {
    local line dates=()
    local bytes='^ *([0-9a-fA-F]{2}:)*[0-9a-fA-F]{2}:?$'
    local text=$(openssl x509 -noout -text -certopt no_serial,no_validity,no_sigdump -dates)
    while IFS= read -r line; do
        if [[ $line == not*=* ]]; then
            dates+=("$(date -d "${line#*=}" +%s)")
        elif ! [[ $line =~ $bytes ]]; then
            echo "$line"
        fi
    done <<<"$text"
    echo "Lifetime: $(( (dates[1] - dates[0] + 30) / 60 )) minutes"
}

# What the tools write, and whatever is in the folders that the arguments name.
print_files() {
    local path mode pem certificates=()
    while read -r path mode; do
        section mode "$path"
        echo "$mode"
        [[ $mode == f* ]] || continue
        section file "$path"
        case $path in
            *.key) read -r pem <"$path" && echo "$pem" ;;
            *.pub) openssl pkey -pubin -in "$path" -noout -text | sed -n 1p ;;
            *) cat "$path" ;;
        esac
        case $path in
            *.crt) certificates+=("$(base64 -w0 "$path")") ;;
            *.conf) certificates+=($(sed -n 's/.*certificate.*-data: //p' "$path" | tr -d "\"'")) ;;
        esac
    done < <(
        format='%p %y %m %u:%g\n'
        find /etc/kubernetes /var/lib/kubelet/*.{yaml,env} "$@" -printf "$format" 2>/dev/null || true
        find /var/lib -maxdepth 1 \( -name kubelet -o -name etcd \) -printf "$format"
    )
    for pem in $(printf '%s\n' "${certificates[@]}" | sort -u); do
        section certificate "$pem"
        base64 -d <<<"$pem" | describe_certificate
    done
}

# Runs a command under a name. Its outcome is the section `succeeded` or `failed`.
step() {
    local name=$1 errors=/run/stderr.$BASHPID
    shift
    section stdout "$name"
    if "$@" 2>"$errors" </dev/null; then
        section succeeded "$name"
    else
        section failed "$name"
        cat "$errors"
        return 1
    fi
}
