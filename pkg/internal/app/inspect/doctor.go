package inspect

import (
	"errors"
	"strings"

	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

const passed, warning, failed = report.Passed, report.Warning, report.Failed

// doctor gathers the checks.
type doctor struct{ report.Diagnosis }

// Doctor checks whether sluice can work on this node. It needs no state, and changes nothing.
func Doctor(paths config.Paths) *report.Diagnosis {
	d := new(doctor)
	d.require("privileges", "the process has the capabilities that it needs", hostcheck.CheckPrivileges())
	if !d.OK() {
		return &d.Diagnosis
	}
	d.checkKernel()
	d.require("bpffs", paths.BPFFS+" will keep the pins", hostcheck.CheckBPFFS(paths.BPFFS))
	d.checkForwarding()
	standingBy := d.checkKubeProxy()
	d.checkFirewall()
	d.checkIPsec()
	// Without a pin directory, the check of the bpffs has failed and said why.
	if pinDir, err := store.Dir(paths.BPFFS); err == nil {
		if attached := d.checkLinks(pinDir); attached {
			d.checkTable(standingBy)
			d.checkRelayLink()
		}
		d.checkFormat1(pinDir)
	}
	return &d.Diagnosis
}

func (d *doctor) add(name, result, detail, fix string) {
	d.Checks = append(d.Checks, report.Check{Name: name, Result: result, Detail: detail, Fix: fix})
}

func (d *doctor) require(name, good string, err error) {
	if unmet, ok := errors.AsType[*hostcheck.Unmet](err); ok {
		d.add(name, failed, unmet.Problem, unmet.Fix)
	} else if err != nil {
		d.add(name, failed, err.Error(), "")
	} else {
		d.add(name, passed, good, "")
	}
}

func (d *doctor) checkKernel() {
	err := hostcheck.CheckKernel()
	if err == nil {
		err = hostcheck.TrySetup()
	}
	d.require("kernel", "it has every feature and module that sluice needs", err)
}

func (d *doctor) checkForwarding() {
	// A cluster without IPv6 need not forward it.
	for _, setting := range []struct{ path, result string }{{"ipv4/ip_forward", failed},
		{"ipv6/conf/all/forwarding", warning}} {
		name := "net." + strings.ReplaceAll(setting.path, "/", ".")
		switch value, err := hostnet.Sysctl(setting.path); {
		case err != nil:
		case value == "0":
			d.add("sysctl", setting.result, name+" is 0, so Services of that family reach only endpoints on this node",
				"sysctl -w "+name+"=1")
		default:
			d.add("sysctl", passed, name+" is on", "")
		}
	}
}

func (d *doctor) checkKubeProxy() (hasRules bool) {
	leftovers, err := hostcheck.KubeProxyRules()
	if len(leftovers) == 0 {
		d.require("kube-proxy", "it has no rules here", err)
	}
	for _, leftover := range leftovers {
		d.add("kube-proxy", failed, "sluice stands by for its "+leftover, "stop kube-proxy, then run: "+removeCommand)
	}
	return len(leftovers) > 0
}

func (d *doctor) checkIPsec() {
	covers, err := hostnet.IPsecCoversFlows()
	if covers {
		d.add("ipsec", warning, "an IPsec policy could select a Service's packets: no flow is bypassed, "+
			"and only pods' flows and localhost NodePorts are relayed, while the rest go direct",
			"to have both back, encrypt a VXLAN or Geneve tunnel between the nodes, or use an xfrm link")
		return
	}
	d.require("ipsec", "no policy selects a Service's packets", err)
}
