package inspect

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
)

// Diagnosis is the report of `sluice doctor`.
type Diagnosis struct {
	Checks []Check `json:"checks"`
}

// Check is one finding.
type Check struct {
	Name string `json:"name"`
	// Result is ok, warning or failed.
	Result string `json:"result"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

const (
	passed  = "ok"
	warning = "warning"
	failed  = "failed"
)

// Doctor checks whether sluice can work on this node. It needs no state, and changes nothing.
func Doctor(paths config.Paths) *Diagnosis {
	d := new(Diagnosis)
	if d.require("privileges", "the process has the capabilities that it needs", hostcheck.CheckPrivileges()); !d.OK() {
		return d
	}
	d.require("kernel", "it has every eBPF feature that sluice needs", hostcheck.CheckKernel())
	d.require("bpffs", paths.BPFFS+" will keep the pins", hostcheck.CheckBPFFS(paths.BPFFS))
	d.checkForwarding()
	d.checkKubeProxy()
	d.checkFirewall()
	d.checkLinks(paths.BPFFS)
	d.checkIPsec()
	return d
}

func (d *Diagnosis) add(name, result, detail, fix string) {
	d.Checks = append(d.Checks, Check{name, result, detail, fix})
}

func (d *Diagnosis) require(name, good string, err error) {
	if unmet, ok := errors.AsType[*hostcheck.Unmet](err); ok {
		d.add(name, failed, unmet.Problem, unmet.Fix)
	} else if err != nil {
		d.add(name, failed, err.Error(), "")
	} else {
		d.add(name, passed, good, "")
	}
}

func (d *Diagnosis) checkForwarding() {
	// A cluster without IPv6 need not forward it.
	for _, setting := range []struct{ path, result string }{{"ipv4/ip_forward", failed}, {"ipv6/conf/all/forwarding", warning}} {
		name := "net." + strings.ReplaceAll(setting.path, "/", ".")
		switch value, err := hostnet.Sysctl(setting.path); {
		case err != nil:
		case value == "0":
			d.add("sysctl", setting.result, name+" is 0, so Services of that family reach only endpoints on this node", "sysctl -w "+name+"=1")
		default:
			d.add("sysctl", passed, name+" is on", "")
		}
	}
}

func (d *Diagnosis) checkKubeProxy() {
	leftovers, err := hostcheck.KubeProxyRules()
	if len(leftovers) == 0 {
		d.require("kube-proxy", "it has no rules here", err)
	}
	for _, leftover := range leftovers {
		d.add("kube-proxy", failed, "sluice stands by for its "+leftover.Name, "stop kube-proxy, then run: "+leftover.Remove)
	}
}

// rivals are how the programs of other eBPF Service proxies and policy engines begin their names.
var rivals = []string{"cil_", "cilium", "calico_", "cali_", "handle_ingress", "handle_egress"}

func (d *Diagnosis) checkLinks(bpffs string) {
	pinDir, err := store.Dir(bpffs)
	if err != nil {
		return // the check of the bpffs has said so
	}
	links, err := hostnet.Inspect(pinDir)
	before := len(d.Checks)
	running := slices.ContainsFunc(links, func(link hostnet.LinkReport) bool { return link.Attached })
	for _, link := range links {
		d.checkLink(link, running)
	}
	if len(d.Checks) == before {
		d.require("links", "nothing on them is in sluice's way", err)
	}
}

func (d *Diagnosis) checkLink(link hostnet.LinkReport, running bool) {
	switch {
	case link.Unsupported:
		d.add("links", warning, link.Name+" has a kind of header that sluice cannot read", "keep Service traffic off it")
	case link.Served && link.IngressQdisc && !hostnet.HasTCX():
		d.add("links", failed, link.Name+" has an ingress qdisc, which excludes sluice's hook on this kernel", "use Linux 6.6 or later, or do without the bandwidth plugin")
	case link.Served && running && !link.Attached:
		d.add("links", failed, link.Name+" lacks sluice's programs", "start the daemon, or read its log")
	}
	for _, other := range link.Others {
		if slices.ContainsFunc(rivals, func(prefix string) bool { return strings.HasPrefix(other.Name, prefix) }) {
			d.add("links", failed, fmt.Sprintf("%s runs %s, of another eBPF Service proxy or policy engine", link.Name, other.Name), "use its netfilter mode, or its own Service proxy in place of sluice")
		} else if other.Ahead {
			d.add("links", warning, fmt.Sprintf("%s runs %s before sluice", link.Name, other.Name), "make sure that it passes packets on to the next program")
		}
	}
}

func (d *Diagnosis) checkIPsec() {
	covers, err := hostnet.IPsecCoversFlows()
	if covers {
		d.add("ipsec", warning, "an IPsec policy could select a Service's packets, which sluice cannot translate once they are encrypted",
			"encrypt a tunnel between the nodes, or use an xfrm link; or make sure that no client or endpoint is in the policy")
		return
	}
	d.require("ipsec", "no policy selects a Service's packets", err)
}

// OK implements Report.
func (d *Diagnosis) OK() bool {
	return !slices.ContainsFunc(d.Checks, func(c Check) bool { return c.Result == failed })
}

// WriteText implements Report.
func (d *Diagnosis) WriteText(t *Table) {
	for _, check := range d.Checks {
		if t.Row(check.Result, check.Name, check.Detail); check.Fix != "" {
			t.Row("", "", "fix: "+check.Fix)
		}
	}
}
