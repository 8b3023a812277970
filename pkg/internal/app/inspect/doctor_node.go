package inspect

import (
	"fmt"
	"slices"
	"strings"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

const daemonFix = "start the daemon, or read its log"

// rivals are the name prefixes of the programs of other eBPF Service proxies and policy engines.
var rivals = []string{"cil_", "cilium", "calico_", "cali_", "handle_ingress", "handle_egress"}

// checkLinks reports whether sluice's programs are on any link.
func (d *doctor) checkLinks(pinDir string) (attached bool) {
	links, err := hostnet.Inspect(pinDir)
	before := len(d.Checks)
	attached = slices.ContainsFunc(links, func(link hostnet.LinkReport) bool { return link.Attached })
	for _, link := range links {
		d.checkLink(link, attached)
	}
	if len(d.Checks) == before {
		d.require("links", "nothing on them is in sluice's way", err)
	}
	return attached
}

func (d *doctor) checkLink(link hostnet.LinkReport, attached bool) {
	switch {
	case link.Unsupported:
		d.add("links", warning, link.Name+" has a kind of header that sluice cannot read", "keep Service traffic off it")
	case link.Served && link.IngressQdisc && !hostnet.HasTCX():
		d.add("links", failed, link.Name+" has an ingress qdisc, which excludes sluice's hook on this kernel",
			"use Linux 6.6 or later, or do without the bandwidth plugin")
	case link.Served && attached && !link.Attached:
		d.add("links", failed, link.Name+" lacks sluice's programs", daemonFix)
	}
	for _, other := range link.Others {
		if slices.ContainsFunc(rivals, func(prefix string) bool { return strings.HasPrefix(other.Name, prefix) }) {
			d.add("links", failed, fmt.Sprintf("%s runs %s, of another eBPF Service proxy or policy engine", link.Name,
				other.Name), "use its netfilter mode, or its own Service proxy in place of sluice")
		} else if other.Ahead {
			d.add("links", warning, fmt.Sprintf("%s runs %s before sluice", link.Name, other.Name),
				"make sure that it passes packets on to the next program")
		}
	}
}

func (d *doctor) checkTable(standingBy bool) {
	const name = "nftables table inet sluice"
	switch present, active, err := nftables.Present(); {
	case err != nil:
		d.add("table", failed, err.Error(), "")
	case !present:
		d.add("table", failed, name+" is missing, so no new flow reaches an endpoint",
			daemonFix+"; and keep other programs from flushing the whole rule set")
	case active:
		d.add("table", passed, name+" is in place and active", "")
	case standingBy:
		d.add("table", passed, name+" is in place, and leaves new flows to kube-proxy", "")
	default:
		d.add("table", failed, name+" is inactive for lack of its marker routes, so no new flow reaches an endpoint",
			daemonFix)
	}
}

func (d *doctor) checkRelayLink() {
	up, err := hostnet.RelayLinkPresent()
	if up || err != nil {
		d.require("relay", "link "+hostnet.RelayLink+" is up", err)
		return
	}
	d.add("relay", warning, "link "+hostnet.RelayLink+" is missing or down, so no flow is relayed and no localhost "+
		"NodePort is served", daemonFix)
}

// checkFormat1 notes what is left of the first release, whose maps have format 1. The check passes, because the daemon
// removes those leftovers by itself.
func (d *doctor) checkFormat1(pinDir string) {
	if present, err := hostnet.Format1Present(pinDir); present || err != nil {
		d.require("upgrade", "the link sluice0, routing rules or routes of an earlier release are still here: "+
			"the daemon removes them when that release's last flow ends", err)
	}
}
