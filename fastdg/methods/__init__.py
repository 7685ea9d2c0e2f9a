"""The built-in methods, each one class in one file, and their names."""

from typing import Any

from fastdg._shared._errors import InputError
from fastdg.methods.adrmx import ADRMX
from fastdg.methods.andmask import ANDMask
from fastdg.methods.c_mixup import CMixup
from fastdg.methods.cad import CAD, CondCAD
from fastdg.methods.causirl import CausIRLCORAL, CausIRLMMD
from fastdg.methods.cdann import CDANN
from fastdg.methods.coral import CORAL
from fastdg.methods.dann import DANN
from fastdg.methods.dfr import DFR
from fastdg.methods.dial import DIAL
from fastdg.methods.diva import DIVA
from fastdg.methods.eqrm import EQRM
from fastdg.methods.erm import ERM
from fastdg.methods.erm_plus_plus import ERMPlusPlus
from fastdg.methods.fish import Fish
from fastdg.methods.fishr import Fishr
from fastdg.methods.groupdro import GroupDRO
from fastdg.methods.hduva import HDUVAMethod
from fastdg.methods.ib_erm import IBERM
from fastdg.methods.iga import IGA
from fastdg.methods.irm import IBIRM, IRM
from fastdg.methods.jigen import JiGen
from fastdg.methods.jtt import JTT
from fastdg.methods.lisa import LISAMethod
from fastdg.methods.matchdg import MatchDG
from fastdg.methods.mcc import MCC
from fastdg.methods.miro import MIRO
from fastdg.methods.mixstyle import MixStyle
from fastdg.methods.mixup import MixupMethod
from fastdg.methods.mldg import MLDG
from fastdg.methods.mmd import MMD
from fastdg.methods.rdm import RDM
from fastdg.methods.rsc import RSC
from fastdg.methods.sagnet import SagNet
from fastdg.methods.sandmask import SANDMask
from fastdg.methods.sd import SD
from fastdg.methods.selfreg import SelfReg
from fastdg.methods.transfer import Transfer
from fastdg.methods.trm import TRM
from fastdg.methods.urm import URM
from fastdg.methods.vrex import VREx
from fastdg.train import Method

METHODS: dict[str, type[Method]] = {
    kind.flag: kind
    for kind in (
        ERM,
        MatchDG,
        CORAL,
        DANN,
        MixupMethod,
        LISAMethod,
        IRM,
        IBIRM,
        VREx,
        ANDMask,
        Fish,
        CMixup,
        GroupDRO,
        MMD,
        CDANN,
        MLDG,
        SagNet,
        RSC,
        SD,
        Fishr,
        SelfReg,
        EQRM,
        MIRO,
        MixStyle,
        MCC,
        ERMPlusPlus,
        DFR,
        JTT,
        IBERM,
        SANDMask,
        IGA,
        TRM,
        CAD,
        CondCAD,
        Transfer,
        CausIRLCORAL,
        CausIRLMMD,
        RDM,
        ADRMX,
        URM,
        DIAL,
        JiGen,
        DIVA,
        HDUVAMethod,
    )
}


def method(flag: str, /, **settings: Any) -> Method:
    """The built-in method that `--method flag` names, as in `fastdg.method("coral", penalty=0.5)`."""
    if flag not in METHODS:
        raise InputError(f"unknown method {flag!r}; use one of {', '.join(METHODS)}")
    return METHODS[flag](**settings)
