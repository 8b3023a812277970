package report

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// Filter selects flows. A zero field selects all.
type Filter struct {
	// Service and Pod are "namespace/name" or "namespace/".
	Service, Pod string
	Address      netip.Prefix
	Port         uint16
	// Protocol is in upper case.
	Protocol, Carrier string
	// Failed selects only failures.
	Failed bool
	// Sample keeps one in so many of the flows that end well, and every failure.
	Sample uint
}

// The words that a Filter takes.
var (
	Protocols = []string{"tcp", "udp", "sctp"}
	Carriers  = []string{"relay", "handoff", "direct", "remapped"}
)

// AddFlags defines a flag for each field.
func (f *Filter) AddFlags(set *pflag.FlagSet) {
	set.Func("service", "only this Service, as `NAMESPACE/NAME`, or those of NAMESPACE/", func(text string) error {
		f.Service = Qualify(text)
		return nil
	})
	set.Func("pod", "only flows from or to this pod, as `NAMESPACE/NAME`, or those of NAMESPACE/", func(text string) error {
		f.Pod = Qualify(text)
		return nil
	})
	set.Func("address", "only flows with an end at this `IP` or in this CIDR", func(text string) (err error) {
		f.Address, err = parseAddresses(text)
		return err
	})
	set.Uint16Var(&f.Port, "port", 0, "only flows with an end at this port")
	set.Var(Word{&f.Protocol, Protocols, strings.ToUpper}, "protocol",
		"only this protocol: "+strings.Join(Protocols, ", "))
	set.Var(Word{&f.Carrier, Carriers, strings.ToLower}, "carrier",
		"only flows with this carrier: "+strings.Join(Carriers, ", "))
	set.BoolVar(&f.Failed, "failed", false, "only refusals, drops and failed dials")
	set.UintVar(&f.Sample, "sample", 1, "with --follow, print one in `N` of the flows that end well, and every failure")
}

func parseAddresses(text string) (netip.Prefix, error) {
	if addr, err := netip.ParseAddr(text); err == nil || text == "" {
		return netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()), nil
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return prefix, errors.New("it is neither an IP address nor a CIDR")
	}
	return prefix, nil
}

// ParseFilter reads terms such as "service=shop/" and "failed", which have the names of the flags.
func ParseFilter(terms []string) (Filter, error) {
	var f Filter
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	f.AddFlags(set)
	for _, term := range terms {
		name, value, hasValue := strings.Cut(strings.TrimSpace(term), "=")
		flag := set.Lookup(name)
		switch {
		case flag == nil:
			return f, fmt.Errorf("%q is not service, pod, address, port, protocol, carrier, failed or sample", name)
		case !hasValue && flag.NoOptDefVal == "":
			return f, fmt.Errorf("%s needs a value, as in %[1]s=VALUE", name)
		case !hasValue:
			value = flag.NoOptDefVal
		}
		if err := flag.Value.Set(value); err != nil {
			return f, fmt.Errorf("%s=%q: %w", name, value, err)
		}
	}
	return f, nil
}

// Admits applies the filters on Service, protocol, address and port, which need no lookup of pod names. The ends are
// the flow's addresses.
func (f *Filter) Admits(service, protocol string, ends ...netip.AddrPort) bool {
	return Selects(f.Service, service) && (f.Protocol == "" || f.Protocol == protocol) &&
		slices.ContainsFunc(ends, func(end netip.AddrPort) bool {
			return (!f.Address.IsValid() || f.Address.Contains(end.Addr())) && (f.Port == 0 || f.Port == end.Port())
		})
}

// AdmitsCarrier applies the filter on the carrier. A failure has no carrier, and always passes.
func (f *Filter) AdmitsCarrier(carrier string) bool {
	return f.Carrier == "" || carrier == "" || f.Carrier == carrier
}

// AdmitsNames applies the filter on the pod, once the names of the flow's ends have been looked up.
func (f *Filter) AdmitsNames(p *Parties) bool {
	return Selects(f.Pod, p.ClientPod) || Selects(f.Pod, p.EndpointPod)
}
