# Prints the guest's hardware and first-boot data as JSON. One awk program, because processes are slow to start under emulation.

function quote_string(text,    out, i, c) {
    for (i = 1; i <= length(text); i++) {
        c = substr(text, i, 1)
        out = out (c in ESCAPES ? ESCAPES[c] : c)
    }
    return "\"" out "\""
}

function format_boolean(value) { return value ? "true" : "false" }
function format_member(name, value) { return quote_string(name) ":" value }
function append_item(list, item) { return list == "" ? item : list "," item }

function read_first_line(path,    text) {
    getline text <path
    close(path)
    return text
}

function run_command(command,    text, line) {
    command = command " 2>/dev/null"
    while ((command | getline line) > 0) text = text line "\n"
    close(command)
    return text
}

# A whole file as a JSON string, or null. The separator is one that no text file holds.
function read_file(path,    text, status) {
    RS = "\001"
    status = (getline text <path)
    close(path)
    RS = "\n"
    return status < 0 ? "null" : quote_string(text)
}

function get_memory_bytes(    fields) {
    split(read_first_line("/proc/meminfo"), fields)
    return sprintf("%.0f", fields[2] * 1024)
}

function describe_disk(name,    sys, serial, head, marker, out) {
    sys = "/sys/block/" name
    serial = name ~ /^vd/ ? read_first_line(sys "/serial") : run_command("tail -c +5 " sys "/device/vpd_pg80")
    head = run_command("xxd -p -l 64 /dev/" name)
    gsub(/\n/, "", serial)
    gsub(/\n/, "", head)
    marker = run_command("dd if=/dev/" name " bs=512 skip=1 count=1")
    out = format_member("name", quote_string(name))
    out = append_item(out, format_member("sizeBytes", sprintf("%.0f", read_first_line(sys "/size") * 512)))
    out = append_item(out, format_member("serial", quote_string(serial)))
    out = append_item(out, format_member("readOnly", format_boolean(name ~ /^sr/ || read_first_line(sys "/ro") == "1")))
    out = append_item(out, format_member("head", quote_string(head)))
    marker = marker ~ /^clean shutdown / ? quote_string(substr(marker, 16, 36)) : "null"
    return "{" append_item(out, format_member("cleanShutdownOf", marker)) "}"
}

function describe_nic(name,    words, count, i, addresses, out) {
    count = split(run_command("ip -o address show dev " name), words)
    for (i = 1; i < count; i++)
        if (words[i] ~ /^inet6?$/) addresses = append_item(addresses, quote_string(words[i + 1]))
    out = format_member("name", quote_string(name))
    out = append_item(out, format_member("mac", quote_string(read_first_line("/sys/class/net/" name "/address"))))
    return "{" append_item(out, format_member("addresses", "[" addresses "]")) "}"
}

# Found by its label and mounted anew for each report, as cloud-init would at a boot.
function read_seed(    device, names, i, out) {
    split(run_command("{ findfs LABEL=cidata || findfs LABEL=CIDATA; }"), device)
    # After its first connection nc ignores SIGCHLD, and system() no longer returns the exit status.
    if (device[1] == "" || run_command("mount -t iso9660 -o ro " device[1] " /mnt && echo yes") == "") return "null"
    split("user-data meta-data network-config vendor-data", names)
    for (i = 1; i in names; i++) out = append_item(out, format_member(names[i], read_file("/mnt/" names[i])))
    system("umount /mnt")
    return "{" out "}"
}

function read_share(    text) {
    if (read_first_line("/proc/cmdline") !~ /lab\.share/ || run_command("mount -t virtiofs share /mnt && echo yes") == "") return "null"
    text = read_file("/mnt/hello")
    system("umount /mnt")
    return text
}

BEGIN {
    for (i = 1; i < 32; i++) ESCAPES[sprintf("%c", i)] = sprintf("\\u%04x", i)
    ESCAPES["\""] = "\\\""
    ESCAPES["\\"] = "\\\\"

    count = split(run_command("ls /sys/block /sys/class/net"), devices)
    for (i = 1; i <= count; i++) {
        if (devices[i] ~ /^(vd|sd|sr)/) disks = append_item(disks, describe_disk(devices[i]))
        if (devices[i] ~ /^eth/) nics = append_item(nics, describe_nic(devices[i]))
    }
    rng = read_first_line("/sys/class/misc/hw_random/rng_current")
    ports = run_command("cat /sys/class/virtio-ports/*/name")

    report = format_member("bootId", quote_string(read_first_line("/proc/sys/kernel/random/boot_id")))
    report = append_item(report, format_member("memoryBytes", get_memory_bytes()))
    report = append_item(report, format_member("cpus", run_command("grep -c ^processor /proc/cpuinfo") + 0))
    report = append_item(report, format_member("cmdline", quote_string(read_first_line("/proc/cmdline"))))
    report = append_item(report, format_member("product", quote_string(read_first_line("/sys/class/dmi/id/product_name"))))
    report = append_item(report, format_member("hwrng", format_boolean(rng ~ /^virtio/)))
    report = append_item(report, format_member("agentPort", format_boolean(index(ports, "org.qemu.guest_agent.0"))))
    # The device node is there with or without a console behind it, but opens only with one.
    report = append_item(report, format_member("hvc0", format_boolean(run_command("true 2>&- </dev/hvc0 && echo yes") != "")))
    report = append_item(report, format_member("disks", "[" disks "]"))
    report = append_item(report, format_member("nics", "[" nics "]"))
    report = append_item(report, format_member("share", read_share()))
    # The fw_cfg entries that Ignition and Combustion read.
    firmware = "/sys/firmware/qemu_fw_cfg/by_name/opt/"
    report = append_item(report, format_member("ignition", read_file(firmware "com.coreos/config/raw")))
    report = append_item(report, format_member("combustion", read_file(firmware "org.opensuse.combustion/script/raw")))
    print "{" append_item(report, format_member("cidata", read_seed())) "}"
}
