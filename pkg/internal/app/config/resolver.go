package config

import (
	"cmp"
	"fmt"
	"slices"

	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
)

// resolver checks settings and collects all that is wrong with them, so that one
// run reports every fault.
type resolver struct {
	flags *Flags
	// document comes from file, or from the flags when file is empty.
	document *kubeproxy.KubeProxyConfiguration
	file     string

	faults   []error
	warnings []string
}

func (f *Flags) newResolver() (*resolver, error) {
	r := &resolver{flags: f, file: f.extra.file}
	if r.file == "" {
		r.document = f.document.DeepCopy()
		// The nftables section has no flags of its own.
		r.document.NFTables.MasqueradeAll = r.document.IPTables.MasqueradeAll
		r.document.NFTables.MasqueradeBit = r.document.IPTables.MasqueradeBit
		r.document.NFTables.SyncPeriod = r.document.IPTables.SyncPeriod
	} else {
		var err error
		if r.document, r.warnings, err = readFile(r.file); err != nil {
			return nil, err
		}
	}
	r.overrideDocument()
	return r, nil
}

// overrideDocument applies the few flags that win over the file.
func (r *resolver) overrideDocument() {
	extra, d := r.flags.extra, r.document
	d.HostnameOverride = cmp.Or(extra.hostname, d.HostnameOverride)
	if r.changed("logging-format") {
		d.Logging.Format = extra.logFormat
	}
	if r.changed("v") {
		d.Logging.Verbosity = r.flags.document.Logging.Verbosity
	}
}

func (r *resolver) changed(flag string) bool { return r.flags.all.Changed(flag) }

// name returns a setting's name as the user wrote it: the flag, or the file and
// field. A setting that has no flag is given by its field.
func (r *resolver) name(setting string) string {
	if field, hasField := fields[setting]; hasField && r.file != "" {
		return r.file + ": " + field
	}
	if r.flags.all.Lookup(setting) == nil {
		return r.file + ": " + setting
	}
	return "--" + setting
}

// section returns the name under which to report a setting that the file also has in its nftables section:
// nftablesField if the file selects nftables mode, and otherwise flag.
func (r *resolver) section(flag, nftablesField string) string {
	if r.file != "" && r.document.Mode == modeNFTables {
		return nftablesField
	}
	return flag
}

func (r *resolver) warn(format string, args ...any) {
	r.warnings = append(r.warnings, fmt.Sprintf(format, args...))
}

// check records err, if there is one, as a fault of the flag's setting.
func (r *resolver) check(flag string, err error) {
	if err != nil {
		r.faults = append(r.faults, fmt.Errorf("%s: %w", r.name(flag), err))
	}
}

// require records a fault of the flag's setting unless ok, and returns ok.
func (r *resolver) require(ok bool, flag, format string, args ...any) bool {
	if !ok {
		r.check(flag, fmt.Errorf(format, args...))
	}
	return ok
}

func within[T cmp.Ordered](r *resolver, flag string, value, low, high T) bool {
	return r.require(low <= value && value <= high, flag, "%v is not between %v and %v", value, low, high)
}

func oneOf[T ~string](r *resolver, flag string, value T, allowed ...T) bool {
	return r.require(slices.Contains(allowed, value), flag, "%q is not one of %s", value, listed(allowed))
}
