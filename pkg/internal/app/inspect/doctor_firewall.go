package inspect

import (
	"fmt"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// checkFirewall names the rules under which sluice behaves unlike kube-proxy.
func (d *doctor) checkFirewall() {
	firewall, err := hostcheck.ReadFirewall()
	if err != nil {
		d.add("firewall", failed, err.Error(), "")
		return
	}
	before := len(d.Checks)
	for _, chain := range firewall.DropForwarded {
		d.checkForwardChain(chain)
	}
	d.warnOfRules(firewall.Sockets, "match on the sending socket",
		"TCP from the node's own processes goes direct, and the connection that serves a localhost NodePort is "+
			"judged as the daemon's",
		"if those clients should be relayed, match on addresses or marks instead")
	d.warnOfRules(firewall.Meters, "limit the rate of forwarded packets or read their payload",
		"no flow is bypassed, so that they see every packet",
		"if lasting flows should be faster, move those rules to a nat chain, which sees only a flow's first packet")
	d.warnOfRules(firewall.Zones, "use conntrack zones",
		"sluice looks only in zone 0, and cannot retry or bypass a flow in another",
		"keep Service traffic in zone 0")
	d.warnOfRules(firewall.Priority, "set or match the packet priority before DNAT",
		"a flow's first packet carries sluice's choice of endpoint there, which a match sees and a change destroys",
		"move them to the forward or postrouting hook, or to a chain with a priority above -100")
	if len(d.Checks) == before {
		d.add("firewall", passed, "no rule makes sluice differ from kube-proxy", "")
	}
	// Almost any rule that drops packets could expose this difference. As a warning it would fire on nearly every node,
	// so it is only a note.
	d.add("refusals", passed,
		"a Service without endpoints is refused at DNAT time, ahead of the filter hooks where kube-proxy refuses: "+
			"a rule there may turn a refusal into a drop under only one of them", "")
}

func (d *doctor) warnOfRules(chains []hostcheck.Chain, action, effect, fix string) {
	if len(chains) == 0 {
		return
	}
	names := make([]string, len(chains))
	for i, chain := range chains {
		names[i] = chain.String()
	}
	const shown = 5
	d.add("firewall", warning, fmt.Sprintf("rules in %s %s: %s", report.Abridge(names, shown), action, effect), fix)
}

// checkForwardChain warns of a chain that drops forwarded packets by default. iptables' FORWARD gets a message of its
// own, because it is the only chain to which kube-proxy adds accept rules.
func (d *doctor) checkForwardChain(chain hostcheck.Chain) {
	detail := fmt.Sprintf("chain %s drops forwarded packets by default, so a Service's flows need a rule that "+
		"accepts them", chain)
	if chain.Table != "filter" || chain.Name != "FORWARD" || chain.Family == "inet" {
		d.add("firewall", warning, detail+", as under kube-proxy",
			"unless it has one, end the chain with `ct status dnat accept`")
		return
	}
	program := chain.Family + "tables-nft"
	if chain.Legacy {
		program = chain.Family + "tables-legacy"
	}
	d.add("firewall", warning, detail+": kube-proxy adds such rules in its iptables and ipvs modes, and sluice does not",
		"unless it has one, run `"+program+" -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT`")
}
