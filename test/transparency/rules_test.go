package transparency

import (
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

// A table is an nftables table that stands for other software on a host.
type table struct {
	host *lab.Host
	name string
}

var tables atomic.Int64

// addTable loads chains and other objects into a new table, which is deleted when t ends.
func addTable(t *testing.T, host *lab.Host, objects ...string) table {
	t.Helper()
	name := fmt.Sprint("other", tables.Add(1))
	host.Nft(t, fmt.Sprintf("table inet %s {\n%s\n}", name, strings.Join(objects, "\n")))
	t.Cleanup(func() { host.Nft(t, "delete table inet "+name) })
	return table{host, name}
}

// chain writes a base chain. Its place is a type, a hook and a priority, such as "filter forward 0".
func chain(place string, rules ...string) string {
	words := strings.Fields(place)
	return fmt.Sprintf("chain %s {\ntype %s hook %s priority %s;\n%s\n}",
		strings.Join(words, "_"), words[0], words[1], words[2], strings.Join(rules, "\n"))
}

// both writes a rule once for each family. In it, $ip stands for ip or ip6, and each %s for the next of the addresses.
func both(rule string, addresses ...lab.Addresses) string {
	var rules []string
	for family, keyword := range map[lab.Family]string{lab.IPv4: "ip", lab.IPv6: "ip6"} {
		text := strings.ReplaceAll(rule, "$ip", keyword)
		for _, a := range addresses {
			text = strings.Replace(text, "%s", a.IP(family).String(), 1)
		}
		rules = append(rules, text)
	}
	return strings.Join(rules, "\n")
}

// Every stateful firewall starts with these. IPv6 cannot find a neighbour without the second.
const (
	acceptReplies   = "ct state established,related accept"
	acceptDiscovery = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept"
)

var counterPattern = regexp.MustCompile(`counter packets (\d+)`)

// packets adds up the table's counters.
func (tb table) packets(t *testing.T) int {
	t.Helper()
	listing := tb.host.Exec(t, "nft", "list", "table", "inet", tb.name)
	counters := counterPattern.FindAllStringSubmatch(listing, -1)
	if len(counters) == 0 {
		t.Fatalf("the table has no counter:\n%s", listing)
	}
	sum := 0
	for _, counter := range counters {
		count, err := strconv.Atoi(counter[1])
		lab.Must(t, err)
		sum += count
	}
	return sum
}

// appendNAT appends a rule to a chain of iptables' nat table in each family, until t ends. The back end is "nft" or
// "legacy".
func appendNAT(t *testing.T, host *lab.Host, backEnd string, rule func(lab.Family) string) {
	t.Helper()
	for family, program := range map[lab.Family]string{lab.IPv4: "iptables-", lab.IPv6: "ip6tables-"} {
		change := func(verb string) {
			host.Exec(t, program+backEnd, strings.Fields("--wait -t nat "+verb+" "+rule(family))...)
		}
		change("-A")
		t.Cleanup(func() { change("-D") })
	}
}

// publishPort writes what Docker and the portmap plugin do: a port on every address of the node leads to a container.
func publishPort(t *testing.T, node *lab.Node, backEnd string, port int, container *lab.Server) {
	t.Helper()
	for _, hook := range []string{"PREROUTING", "OUTPUT"} {
		for _, protocol := range lab.Protocols {
			appendNAT(t, node.Host, backEnd, func(family lab.Family) string {
				return fmt.Sprintf("%s -m addrtype --dst-type LOCAL -p %s --dport %d -j DNAT --to-destination %s",
					hook, protocol, port, container.Host.At(family, container.Port))
			})
		}
	}
}

// addRoutingRule adds what `ip rule` takes, in the family of addr, until t ends.
func addRoutingRule(t *testing.T, host *lab.Host, addr netip.Addr, rule string) {
	t.Helper()
	family := "-6"
	if addr.Is4() {
		family = "-4"
	}
	change := func(verb string) { host.Exec(t, "ip", strings.Fields(family+" rule "+verb+" "+rule)...) }
	change("add")
	t.Cleanup(func() { change("delete") })
}
